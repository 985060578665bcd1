// Package crash lets a program end in its own way when any of the library's goroutines panics.
//
// A panic is never turned into an error. Whoever waits for the goroutine would go on with half-made
// state, whereas a run that dies, at whatever moment, can be resumed.
package crash

import (
	"fmt"
	"path"
	"runtime"
	"strings"
)

// Exit is told of a panic and where it began, and must not return. Set it before any goroutine starts.
var Exit func(value any, where string)

// Catch is deferred first in every goroutine. If Exit is not set, a panic takes its usual course.
func Catch() {
	if Exit == nil {
		return
	}
	if value := recover(); value != nil {
		Exit(value, origin())
	}
}

// origin returns the innermost place outside the runtime on the stack of Catch's caller.
func origin() string {
	const own = 3 // runtime.Callers, origin and Catch
	var callers [32]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(own, callers[:])])
	for {
		if frame, more := frames.Next(); !more || !strings.Contains(frame.Function, "runtime") {
			return fmt.Sprintf("%s, %s:%d", path.Base(frame.Function), path.Base(frame.File), frame.Line)
		}
	}
}
