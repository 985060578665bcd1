// Package cuda implements kernels.Device on an NVIDIA GPU of compute capability 8.0 or later.
//
// The kernels are our own (src/), embedded as PTX (ptx/) that the driver compiles at run time, so
// nothing but the driver need be installed. By default the driver is loaded at run time, without cgo;
// with the build tag "cu" it is linked through gorgonia.org/cu.
//
// Operations queue on one stream. Weights arrive beside it, each band on the stream of its staging buffer.
package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/kernels"
)

// Device is one GPU. kernels.Device documents its methods.
type Device struct {
	driver  driver
	name    string
	compute stream
	failure atomic.Pointer[error] // the first one
	closed  atomic.Bool

	pool      pool
	staging   staging
	modules   map[string]func() (module, error)
	functions map[kernel]function
	compiling sync.WaitGroup
	// unsent keeps alive what the driver may not have read yet.
	unsent [][]byte

	// plainBF16 rounds activations to bf16 in products, as other libraries do. That is too coarse to
	// verify with, and serves to compare speeds.
	plainBF16 bool
}

var _ kernels.Device = (*Device)(nil)

var errClosed = errors.New("the device is closed")

// Open returns the GPU of that index, or an error that says why there is none to use.
func Open(index int) (*Device, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	drv, gpu, err := openDriver(index)
	if err != nil {
		return nil, fmt.Errorf("cuda: %w", err)
	}
	return newDevice(drv, gpu)
}

func newDevice(drv driver, gpu hardware) (*Device, error) {
	d := &Device{
		driver:    drv,
		name:      gpu.name,
		pool:      pool{driver: drv},
		staging:   staging{driver: drv, turns: make(chan struct{}, maxStages)},
		modules:   map[string]func() (module, error){},
		functions: map[kernel]function{},
	}
	err := d.do(func() (err error) {
		if gpu.major < 8 {
			return fmt.Errorf("compute capability is %d.%d; 8.0 or later is needed", gpu.major, gpu.minor)
		}
		if d.compute, err = drv.newStream(); err == nil {
			// The smallest module shows whether the driver can compile at all, while the caller can still choose the CPU.
			_, err = d.module("rows")()
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	d.compileAhead()
	return d, nil
}

// do runs f unless something has failed, and returns the device's first failure.
// A context belongs to a thread and goroutines wander, so f is held on one with the context current.
func (d *Device) do(f func() error) error {
	if err := d.failure.Load(); err != nil {
		return *err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := d.driver.enter()
	if err == nil {
		err = f()
	}
	if err != nil {
		return d.fail(err)
	}
	return nil
}

// try is do for the operations that leave their errors to Sync and Download.
func (d *Device) try(f func() error) { _ = d.do(f) }

func (d *Device) fail(err error) error {
	err = fmt.Errorf("cuda: %s: %w", d.name, err)
	d.failure.CompareAndSwap(nil, &err)
	return *d.failure.Load()
}

// Name implements kernels.Device.
func (d *Device) Name() string { return d.name }

// Sync implements kernels.Device.
func (d *Device) Sync() error {
	return d.do(d.waitForCompute)
}

// Close implements kernels.Device. No other call may be in progress.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	_ = d.fail(errClosed)
	d.compiling.Wait()
	return d.driver.close()
}
