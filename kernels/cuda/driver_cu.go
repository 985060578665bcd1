//go:build cu

package cuda

// #include <cuda.h>
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"
)

// cuDriver binds the driver through gorgonia.org/cu. That package lacks two calls that we need,
// for pinned memory and for large shared memory, so those are made directly.
type cuDriver struct {
	context cu.CUContext
}

func openDriver(index int) (driver, hardware, error) {
	count, err := cu.NumDevices()
	if err := cmp.Or(checkVersion(cu.Version()), err, checkIndex(index, count)); err != nil {
		return nil, hardware{}, err
	}
	device, err := cu.GetDevice(index)
	name, nameErr := device.Name()
	major, majorErr := device.Attribute(cu.ComputeCapabilityMajor)
	minor, minorErr := device.Attribute(cu.ComputeCapabilityMinor)
	if err := cmp.Or(err, nameErr, majorErr, minorErr); err != nil {
		return nil, hardware{}, err
	}
	context, err := device.MakeContext(cu.SchedAuto)
	return &cuDriver{context}, hardware{name, major, minor}, err
}

func check(result C.CUresult) error {
	if result != C.CUDA_SUCCESS {
		return fmt.Errorf("CUDA error %d", result)
	}
	return nil
}

func (d *cuDriver) enter() error { return cu.SetCurrentContext(d.context) }
func (d *cuDriver) close() error { return d.context.Destroy() }

func (*cuDriver) freeMemory() (int64, error) {
	free, _, err := cu.MemInfo()
	return free, err
}

func (*cuDriver) alloc(bytes int) (address, error) {
	p, err := cu.MemAlloc(int64(bytes))
	return address(p), err
}

func (*cuDriver) free(a address) error { return cu.MemFree(cu.DevicePtr(a)) }

func (*cuDriver) allocPinned(bytes int) ([]byte, error) {
	var p unsafe.Pointer
	if err := check(C.cuMemHostAlloc(&p, C.size_t(bytes), 0)); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(p), bytes), nil
}

func (*cuDriver) upload(dst address, src []byte, s stream) error {
	return cu.MemcpyHtoDAsync(cu.DevicePtr(dst), unsafe.Pointer(&src[0]), int64(len(src)), s.(cu.Stream))
}

func (*cuDriver) download(dst []byte, src address, s stream) error {
	return cu.MemcpyDtoHAsync(unsafe.Pointer(&dst[0]), cu.DevicePtr(src), int64(len(dst)), s.(cu.Stream))
}

func (*cuDriver) newStream() (stream, error) { return cu.MakeStream(cu.NonBlocking) }
func (*cuDriver) wait(s stream) error        { return s.(cu.Stream).Synchronize() }
func (*cuDriver) newEvent() (event, error)   { return cu.MakeEvent(cu.DisableTiming) }

func (*cuDriver) freeEvent(e event) error {
	handle := e.(cu.Event)
	return cu.DestroyEvent(&handle)
}

func (*cuDriver) record(e event, s stream) error  { return e.(cu.Event).Record(s.(cu.Stream)) }
func (*cuDriver) waitFor(e event) error           { return e.(cu.Event).Synchronize() }
func (*cuDriver) load(ptx string) (module, error) { return cu.LoadData(ptx) }

func (*cuDriver) function(m module, name string, maxSharedBytes int) (function, error) {
	f, err := m.(cu.Module).Function(name)
	if err != nil || maxSharedBytes == 0 {
		return f, err
	}
	handle := *(*C.CUfunction)(unsafe.Pointer(&f)) // its only field, which it does not export
	return f, check(C.cuFuncSetAttribute(handle, C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, C.int(maxSharedBytes)))
}

func (*cuDriver) launch(f function, g grid, s stream, params []unsafe.Pointer) error {
	return f.(cu.Function).Launch(g.x, g.y, 1, g.threads, 1, 1, g.sharedBytes, s.(cu.Stream), params)
}
