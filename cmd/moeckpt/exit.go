package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/shard/run"
)

const (
	exitDifferent   = 1
	exitFailed      = 2
	exitInterrupted = 130
)

// errDifferent ends a command that has already reported a difference.
var errDifferent = errors.New("a difference was found")

// exit reports how a command ended, and returns the exit code for it.
func (t *terminal) exit(err error) int {
	t.endProgress()
	var stopped *run.Stopped
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errDifferent):
		return exitDifferent
	case errors.Is(err, moeckpt.ErrDifferent) && errors.As(err, &stopped):
		t.fail(fmt.Sprintf("%v; nothing was published, and the output is kept in %s", err, stopped.Staging))
		return exitDifferent
	case errors.Is(err, moeckpt.ErrDifferent):
		t.fail(err.Error())
		return exitDifferent
	case errors.Is(err, context.Canceled) && t.writing.Load():
		t.fail("interrupted; to go on, run the same command with --resume")
		return exitInterrupted
	case errors.Is(err, context.Canceled):
		t.fail("interrupted")
		return exitInterrupted
	case errors.As(err, &stopped):
		t.fail(fmt.Sprintf("%v; what was written is kept in %s, and --resume goes on from there", err, stopped.Staging))
	default:
		t.fail(err.Error())
	}
	return exitFailed
}

// crash ends the program after a panic. It does so at once, so that nothing is published.
func (t *terminal) crash(value any, where string) {
	t.crashed.Do(func() {
		t.endProgress()
		t.fail(fmt.Sprintf("internal error: %v (in %s); please report this bug, with the trace that GOTRACEBACK=all prints", value, where))
		os.Exit(exitFailed)
	})
}
