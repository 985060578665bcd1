package main

import "runtime"

// heapFloor is never touched, so it takes no memory, but it makes the collector wait for as much
// garbage again. Each collection stops every core, and planning would otherwise cause a dozen.
var heapFloor = make([]byte, min(2*runtime.GOMAXPROCS(0), 32)<<20) //nolint:unused // the collector reads it
