// Command moeckpt converts, reshards and verifies Mixture-of-Experts checkpoints.
// It owns the flags, the tables, the progress bars and the exit codes.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/crash"
)

// stopTime is how long a command has to stop by itself. Any moment is a safe one to die at.
const stopTime = 800 * time.Millisecond

func main() {
	cores.KeepSpare()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	term := newTerminal(os.Stdout, os.Stderr)
	ended := make(chan error, 1)
	if os.Getenv("GOTRACEBACK") == "" {
		crash.Exit = term.crash
	}
	go func() {
		defer crash.Catch()
		ended <- execute(ctx, newRoot(term))
	}()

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

// execute runs the command line, and adds the valid commands to the error of an unknown one.
func execute(ctx context.Context, root *cobra.Command) error {
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && cmd.HasSubCommands() && strings.HasPrefix(err.Error(), "unknown command") {
		var names []string
		for _, sub := range cmd.Commands() {
			if sub.IsAvailableCommand() {
				names = append(names, sub.Name())
			}
		}
		return fmt.Errorf("%w; valid: %s", err, strings.Join(names, " "))
	}
	return err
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
		// Cobra's suggestions take several lines, and a message is one.
		DisableSuggestions: true,
	}
	root.SetOut(t.out)
	root.SetErr(t.err)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	cobra.EnableCommandSorting = false
	root.AddCommand(inspectCommand(t), convertCommand(t), reshardCommand(t), diffCommand(t), verifyCommand(t),
		checkCommand(t), rulesCommand(t), synthCommand(t), versionCommand(t))
	for _, cmd := range root.Commands() {
		groupFlags(cmd)
	}
	root.InitDefaultCompletionCmd()
	completion := root.Commands()[len(root.Commands())-1]
	completion.Example = "  moeckpt completion bash > moeckpt.bash"
	// Only a command that runs checks its arguments. A script should not take the help for completions.
	completion.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	return root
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
