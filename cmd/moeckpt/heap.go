package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"sync"
)

// heapFloor is never touched, so it takes no memory, but it makes the collector wait for as much
// garbage again. Each collection stops every core, and planning would otherwise cause a dozen.
var heapFloor = make([]byte, min(2*runtime.GOMAXPROCS(0), 32)<<20) //nolint:unused // the collector reads it

// limitGarbage collects when the heap has grown by half, unless GOGC is set. A forward pass on the CPU holds
// half a GiB of buffers, and Go's default would let the process grow to twice that.
var limitGarbage = sync.OnceFunc(func() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
})
