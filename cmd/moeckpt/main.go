// Command moeckpt converts, reshards and verifies Mixture-of-Experts checkpoints.
// It owns the flags, the tables, the progress bars and the exit codes.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/shard/run"
)

// version is set by the release build.
var version string

const (
	exitDifferent   = 1
	exitFailed      = 2
	exitInterrupted = 130
)

// stopTime is how long a command has to stop by itself. Any moment is a safe one to die at.
const stopTime = 800 * time.Millisecond

// errDifferent ends a command that has already reported a difference.
var errDifferent = errors.New("a difference was found")

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	term := newTerminal(os.Stdout, os.Stderr)
	ended := make(chan error, 1)
	go func() { ended <- newRoot(term).ExecuteContext(ctx) }()

	var err error
	select {
	case err = <-ended:
	case <-ctx.Done():
		select {
		case err = <-ended:
		case <-time.After(stopTime):
			err = ctx.Err()
		}
	}
	os.Exit(term.exit(err))
}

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

func newRoot(t *terminal) *cobra.Command {
	root := &cobra.Command{
		Use:   "moeckpt",
		Short: "Convert, reshard and verify Mixture-of-Experts checkpoints",
		Long: `moeckpt moves Mixture-of-Experts checkpoints between Hugging Face, Megatron, nanotron and your own
layouts, and proves the result by running the model's forward pass.

Exit codes: 0 done or equal, 1 a difference was found, 2 anything else, 130 interrupted.`,
		Example: `  moeckpt synth tiny --like tiny
  moeckpt convert tiny tiny-megatron --to megatron --tp 2 --pp 2 --ep 4 --etp 1 --verify
  moeckpt inspect tiny-megatron`,
		Version:       buildVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetOut(t.out)
	root.SetErr(t.err)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	cobra.EnableCommandSorting = false
	root.AddCommand(inspectCommand(t), convertCommand(t), reshardCommand(t), diffCommand(t), verifyCommand(t),
		checkCommand(t), rulesCommand(t), synthCommand(t))
	for _, cmd := range root.Commands() {
		cmd.Flags().SortFlags = false
	}
	return root
}

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); version == "" && ok {
		return info.Main.Version
	}
	return version
}

// operands accepts from least to most arguments, and otherwise shows how the command is used.
func operands(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		for _, arg := range args {
			if arg == "" {
				return fmt.Errorf("an argument is empty; usage: %s", cmd.UseLine())
			}
		}
		return nil
	}
}
