//go:build !cu

package cuda

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Constants of cuda.h.
const (
	attributeMajor          = 75
	attributeMinor          = 76
	attributeMaxSharedBytes = 8
	statusNoDevice          = 100
	streamNonBlocking       = 1
	eventDisableTiming      = 2
)

// status is a CUresult.
type status int32

// library is libcuda, loaded at run time so that neither cgo nor a driver is needed to build or start.
type library struct {
	getErrorString     func(s status, text **byte) status
	driverGetVersion   func(version *int32) status
	init               func(flags uint32) status
	deviceGetCount     func(count *int32) status
	deviceGet          func(device *int32, index int32) status
	deviceGetName      func(name *byte, size, device int32) status
	deviceGetAttribute func(value *int32, attribute, device int32) status
	ctxCreate          func(context *uintptr, flags uint32, device int32) status
	ctxSetCurrent      func(context uintptr) status
	ctxDestroy         func(context uintptr) status
	memGetInfo         func(free, total *int64) status
	memAlloc           func(a *address, bytes int) status
	memFree            func(a address) status
	memAllocHost       func(p **byte, bytes int) status
	memcpyHtoDAsync    func(dst address, src *byte, bytes int, stream uintptr) status
	memcpyDtoHAsync    func(dst *byte, src address, bytes int, stream uintptr) status
	streamCreate       func(stream *uintptr, flags uint32) status
	streamSynchronize  func(stream uintptr) status
	eventCreate        func(event *uintptr, flags uint32) status
	eventDestroy       func(event uintptr) status
	eventRecord        func(event, stream uintptr) status
	eventSynchronize   func(event uintptr) status
	moduleLoadData     func(module *uintptr, image string) status
	moduleGetFunction  func(function *uintptr, module uintptr, name string) status
	funcSetAttribute   func(function uintptr, attribute, value int32) status
	launchKernel       func(function uintptr, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes int,
		stream uintptr, params, extra *unsafe.Pointer) status
}

var loadLibrary = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		if _, absent := os.Stat("/dev/nvidiactl"); absent != nil {
			return nil, fmt.Errorf("%w: no NVIDIA driver: %w", ErrNoGPU, err)
		}
		return nil, fmt.Errorf("the NVIDIA driver's library is missing: %w", err)
	}
	l := new(library)
	for name, field := range l.symbols() {
		symbol, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("the NVIDIA driver is too old: %w", err)
		}
		purego.RegisterFunc(field, symbol)
	}
	if s := l.init(0); s == statusNoDevice {
		return nil, ErrNoGPU
	} else if err := l.check(s); err != nil {
		return nil, fmt.Errorf("the NVIDIA driver does not start: %w", err)
	}
	var version int32
	if err := l.check(l.driverGetVersion(&version)); err != nil {
		return nil, err
	}
	return l, checkVersion(int(version))
})

func (l *library) symbols() map[string]any {
	return map[string]any{
		"cuGetErrorString":     &l.getErrorString,
		"cuDriverGetVersion":   &l.driverGetVersion,
		"cuInit":               &l.init,
		"cuDeviceGetCount":     &l.deviceGetCount,
		"cuDeviceGet":          &l.deviceGet,
		"cuDeviceGetName":      &l.deviceGetName,
		"cuDeviceGetAttribute": &l.deviceGetAttribute,
		"cuCtxCreate_v2":       &l.ctxCreate,
		"cuCtxSetCurrent":      &l.ctxSetCurrent,
		"cuCtxDestroy_v2":      &l.ctxDestroy,
		"cuMemGetInfo_v2":      &l.memGetInfo,
		"cuMemAlloc_v2":        &l.memAlloc,
		"cuMemFree_v2":         &l.memFree,
		"cuMemAllocHost_v2":    &l.memAllocHost,
		"cuMemcpyHtoDAsync_v2": &l.memcpyHtoDAsync,
		"cuMemcpyDtoHAsync_v2": &l.memcpyDtoHAsync,
		"cuStreamCreate":       &l.streamCreate,
		"cuStreamSynchronize":  &l.streamSynchronize,
		"cuEventCreate":        &l.eventCreate,
		"cuEventDestroy_v2":    &l.eventDestroy,
		"cuEventRecord":        &l.eventRecord,
		"cuEventSynchronize":   &l.eventSynchronize,
		"cuModuleLoadData":     &l.moduleLoadData,
		"cuModuleGetFunction":  &l.moduleGetFunction,
		"cuFuncSetAttribute":   &l.funcSetAttribute,
		"cuLaunchKernel":       &l.launchKernel,
	}
}

func (l *library) check(s status) error {
	if s == 0 {
		return nil
	}
	var text *byte
	if l.getErrorString(s, &text) != 0 {
		return fmt.Errorf("CUDA error %d", s)
	}
	n := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(text), n)) != 0 {
		n++
	}
	return fmt.Errorf("%s (CUDA error %d)", unsafe.String(text, n), s)
}

type puregoDriver struct {
	*library
	context uintptr
}

func openDriver(index int) (driver, hardware, error) {
	l, err := loadLibrary()
	if err != nil {
		return nil, hardware{}, err
	}
	var count, device, major, minor int32
	if err := cmp.Or(l.check(l.deviceGetCount(&count)), checkIndex(index, int(count))); err != nil {
		return nil, hardware{}, err
	}
	d := &puregoDriver{library: l}
	buffer := make([]byte, 256)
	err = l.check(cmp.Or(
		l.deviceGet(&device, int32(index)),
		l.deviceGetName(&buffer[0], int32(len(buffer)), device),
		l.deviceGetAttribute(&major, attributeMajor, device),
		l.deviceGetAttribute(&minor, attributeMinor, device),
	))
	if err == nil {
		err = l.check(l.ctxCreate(&d.context, 0, device))
	}
	name, _, _ := bytes.Cut(buffer, []byte{0})
	return d, hardware{string(name), int(major), int(minor)}, err
}

func (d *puregoDriver) enter() error { return d.check(d.ctxSetCurrent(d.context)) }
func (d *puregoDriver) close() error { return d.check(d.ctxDestroy(d.context)) }

func (d *puregoDriver) freeMemory() (free int64, err error) {
	err = d.check(d.memGetInfo(&free, new(int64)))
	return free, err
}

func (d *puregoDriver) alloc(bytes int) (a address, err error) {
	err = d.check(d.memAlloc(&a, bytes))
	return a, err
}

func (d *puregoDriver) free(a address) error { return d.check(d.memFree(a)) }

func (d *puregoDriver) allocPinned(bytes int) ([]byte, error) {
	var p *byte
	if err := d.check(d.memAllocHost(&p, bytes)); err != nil {
		return nil, err
	}
	return unsafe.Slice(p, bytes), nil
}

func (d *puregoDriver) upload(dst address, src []byte, s stream) error {
	return d.check(d.memcpyHtoDAsync(dst, &src[0], len(src), s.(uintptr)))
}

func (d *puregoDriver) download(dst []byte, src address, s stream) error {
	return d.check(d.memcpyDtoHAsync(&dst[0], src, len(dst), s.(uintptr)))
}

func (d *puregoDriver) newStream() (stream, error) {
	var s uintptr
	err := d.check(d.streamCreate(&s, streamNonBlocking))
	return s, err
}

func (d *puregoDriver) wait(s stream) error { return d.check(d.streamSynchronize(s.(uintptr))) }

func (d *puregoDriver) newEvent() (event, error) {
	var e uintptr
	err := d.check(d.eventCreate(&e, eventDisableTiming))
	return e, err
}

func (d *puregoDriver) freeEvent(e event) error { return d.check(d.eventDestroy(e.(uintptr))) }

func (d *puregoDriver) record(e event, s stream) error {
	return d.check(d.eventRecord(e.(uintptr), s.(uintptr)))
}

func (d *puregoDriver) waitFor(e event) error { return d.check(d.eventSynchronize(e.(uintptr))) }

func (d *puregoDriver) load(ptx string) (module, error) {
	var m uintptr
	err := d.check(d.moduleLoadData(&m, ptx))
	return m, err
}

func (d *puregoDriver) function(m module, name string, maxSharedBytes int) (function, error) {
	var f uintptr
	if err := d.check(d.moduleGetFunction(&f, m.(uintptr), name)); err != nil || maxSharedBytes == 0 {
		return f, err
	}
	return f, d.check(d.funcSetAttribute(f, attributeMaxSharedBytes, int32(maxSharedBytes)))
}

func (d *puregoDriver) launch(f function, g grid, s stream, params []unsafe.Pointer) error {
	return d.check(d.launchKernel(f.(uintptr), g.x, g.y, 1, g.threads, 1, 1, g.sharedBytes, s.(uintptr), &params[0], nil))
}
