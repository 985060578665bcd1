// Package cores says how many workers to run, and keeps Go's scheduler out of their way.
//
// A worker spends nearly all its time in short system calls. If it has run for 10 ms without
// yielding, or no processor is idle, the runtime takes its processor away in mid-call and then polls
// every 20 µs to do so again. That cost a conversion on two cores a fifth of its speed.
package cores

import (
	"cmp"
	"runtime"
	"time"
)

var count int

// Count returns the number of workers that keeps every core busy.
func Count() int { return cmp.Or(count, runtime.GOMAXPROCS(0)) }

// KeepSpare gives the runtime one more processor than there are workers. That is a setting of the
// whole program, so it is for main to call, once and first.
func KeepSpare() {
	count = runtime.GOMAXPROCS(0)
	runtime.GOMAXPROCS(count + 1)
}

// A Turn is one worker's time since it last yielded.
type Turn struct{ began time.Time }

// Pass yields if the turn is growing long.
func (t *Turn) Pass() {
	const length = 5 * time.Millisecond
	if time.Since(t.began) > length {
		runtime.Gosched()
		t.began = time.Now()
	}
}
