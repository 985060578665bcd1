//go:build linux

package main

import (
	"cmp"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A driver is libcuda with a context on the first GPU. The baseline calls it directly, so that a
// change in kernels/cuda cannot move both sides of a ratio.
type driver struct {
	library, context uintptr
}

type driverFunction func(args ...uintptr) error

func (d *driver) function(name string) driverFunction {
	symbol, err := purego.Dlsym(d.library, name)
	return func(args ...uintptr) error {
		if err != nil {
			return err
		}
		if status, _, _ := purego.SyscallN(symbol, args...); int32(status) != 0 {
			return fmt.Errorf("%s: CUDA error %d", name, int32(status))
		}
		return nil
	}
}

// create calls a function whose first argument receives its result.
func create[T any](d *driver, name string, args ...uintptr) (T, error) {
	result := new(T)
	var pinner runtime.Pinner
	pinner.Pin(result)
	defer pinner.Unpin()
	err := d.function(name)(append([]uintptr{uintptr(unsafe.Pointer(result))}, args...)...)
	return *result, err
}

// buffersPerWorker lets a worker read one chunk while the last goes up.
const buffersPerWorker = 2

// uploader starts the driver, and returns a worker that reads chunks into pinned memory and copies them to the GPU.
func uploader(workers, chunkSize int) (_ func(int, *queue) error, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	d := new(driver)
	if d.library, err = purego.Dlopen("libcuda.so.1", purego.RTLD_NOW); err != nil {
		return nil, err
	}
	if err := d.function("cuInit")(0); err != nil {
		return nil, err
	}
	if d.context, err = create[uintptr](d, "cuCtxCreate_v2", 0, 0); err != nil {
		return nil, err
	}
	total := workers * buffersPerWorker * chunkSize
	host, errHost := create[*byte](d, "cuMemAllocHost_v2", uintptr(total))
	device, errDevice := create[uintptr](d, "cuMemAlloc_v2", uintptr(total))
	if err := cmp.Or(errHost, errDevice); err != nil {
		return nil, err
	}
	return func(worker int, q *queue) error {
		first := worker * buffersPerWorker * chunkSize
		return d.upload(q, unsafe.Slice(host, total)[first:][:buffersPerWorker*chunkSize], device+uintptr(first))
	}, nil
}

// upload empties the queue through pinned memory, which it cuts into buffers with a stream each.
func (d *driver) upload(q *queue, pinned []byte, device uintptr) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	const nonBlocking = 1
	var streams [buffersPerWorker]uintptr
	err = d.function("cuCtxSetCurrent")(d.context)
	for i := 0; i < len(streams) && err == nil; i++ {
		streams[i], err = create[uintptr](d, "cuStreamCreate", nonBlocking)
	}
	send, wait := d.function("cuMemcpyHtoDAsync_v2"), d.function("cuStreamSynchronize")
	size := len(pinned) / buffersPerWorker
	for i := 0; err == nil; i = (i + 1) % buffersPerWorker {
		if err := wait(streams[i]); err != nil {
			return err
		}
		data, errRead := q.next(pinned[i*size:][:size])
		if errRead != nil || len(data) == 0 {
			return cmp.Or(errRead, d.function("cuCtxSynchronize")())
		}
		err = send(device+uintptr(i*size), uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), streams[i])
	}
	return err
}
