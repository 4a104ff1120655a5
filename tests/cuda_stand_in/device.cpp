// The part of the stand-in that Python cannot reach: torch's notion of a CUDA device, and a tensor's label.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

constexpr DeviceIndex CARDS = 8;
static thread_local DeviceIndex current = 0;  // as under CUDA, each thread starts on the first card

// Every kernel has ended by the time that it returns. So there is one stream, and an event has always happened.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return CARDS; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

extern "C" {

void plug_in() {
  impl::registerDeviceGuard(kCUDA, new Guard());
  // Importing torch has made its hooks already, and it never looks for others. These are built over them.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

// A negative index only asks.
int exchange_device(int index) {
  return Guard().exchangeDevice(Device(kCUDA, std::max(index, -1))).index();
}

void label_storage(StorageImpl* storage, int type, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(Device(DeviceType(type), index));
}

void label_tensor(TensorImpl* tensor, int type, int index) {
  label_storage(tensor->storage().unsafeGetStorageImpl(), type, index);
  bool was_allowed = tensor->allow_tensor_metadata_change();
  tensor->set_allow_tensor_metadata_change(true);
  tensor->set_storage_keep_dtype(tensor->storage());  // which takes the storage's device
  tensor->set_allow_tensor_metadata_change(was_allowed);
  tensor->_change_backend_component_keys(Device(DeviceType(type), index));
}
}
