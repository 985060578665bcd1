package cuda

import (
	"errors"
	"fmt"
	"unsafe"
)

// address is a place in device memory.
type address uint64

// Handles are whatever the binding uses for them.
type (
	stream   any
	event    any
	module   any
	function any
)

// driver is the part of the CUDA driver API that we use, bound to a context of its own on one GPU.
// The build tag "cu" selects which binding provides openDriver. Every call but enter and close needs
// the context to be current on the calling thread.
type driver interface {
	enter() error // makes the context current on this thread
	close() error // destroys the context and all that was made in it

	freeMemory() (bytes int64, err error)
	alloc(bytes int) (address, error)
	free(address) error
	allocPinned(bytes int) ([]byte, error)
	upload(dst address, src []byte, s stream) error
	download(dst []byte, src address, s stream) error

	newStream() (stream, error)
	wait(stream) error
	newEvent() (event, error)
	freeEvent(event) error
	record(event, stream) error
	waitFor(event) error

	load(ptx string) (module, error)
	function(m module, name string, maxSharedBytes int) (function, error)
	launch(f function, g grid, s stream, params []unsafe.Pointer) error
}

// hardware describes the GPU that a driver was opened on.
type hardware struct {
	name         string
	major, minor int // compute capability
}

// grid is the shape of a launch.
type grid struct {
	x, y        int // blocks
	threads     int
	sharedBytes int
}

// ErrNoGPU says that there is no NVIDIA GPU to see, as opposed to one that cannot be used.
var ErrNoGPU = errors.New("no NVIDIA GPU is visible")

// checkVersion takes what cuDriverGetVersion says. An older driver opens, but cannot compile our PTX.
func checkVersion(version int) error {
	if version < 12000 {
		return fmt.Errorf("the NVIDIA driver is for CUDA %d.%d; 12.0 or later is needed", version/1000, version%1000/10)
	}
	return nil
}

func checkIndex(index, count int) error {
	if count == 0 {
		return ErrNoGPU
	}
	if index < 0 || index >= count {
		return fmt.Errorf("no GPU %d: the driver sees %d, numbered from 0", index, count)
	}
	return nil
}
