package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/verify"
)

func diffCommand(t *terminal) *cobra.Command {
	o := moeckpt.VerifyOptions{Checks: []verify.Check{verify.CheckTensors}}
	cmd := &cobra.Command{
		Use:     "diff A B",
		Short:   "Compare two checkpoints' weights exactly, whatever their layouts",
		Example: `  moeckpt diff tiny tiny-megatron`,
		Args:    operands(2, 2),
	}
	return comparisonCommand(t, cmd, &o, &reportFiles{})
}

func verifyCommand(t *terminal) *cobra.Command {
	var o moeckpt.VerifyOptions
	var files reportFiles
	cmd := &cobra.Command{
		Use:   "verify A [B]",
		Short: "Run checkpoints as their frameworks would, and say where they differ",
		Long: `Run two checkpoints as their frameworks would, and say where they differ. With --expect, hold them
against recorded outputs too; A alone is then enough.

Checks:
  tensors  the logical parameters are equal, every replica included
  moe      each MoE block gives the same output, with tokens forced through every expert
  logits   so does the whole model`,
		Example: `  moeckpt verify tiny tiny-megatron --html report.html
  moeckpt verify tiny --dump baseline.safetensors
  moeckpt verify tiny-megatron --expect baseline.safetensors --junit report.xml`,
		Args: operands(1, 2),
	}
	flags, plain := flagSet{cmd}, cmd.Flags()
	plain.StringVar(&o.Expect, "expect", "", "a safetensors `FILE` of recorded inputs and outputs")
	flags.parsed("checks", "LIST", "some of tensors,moe,logits (default: all that can run)", func(text string) error {
		for word := range strings.SplitSeq(strings.ToLower(text), ",") {
			check := verify.Check(strings.TrimSpace(word))
			if !slices.Contains([]verify.Check{verify.CheckTensors, verify.CheckMoE, verify.CheckLogits}, check) {
				return errors.New("valid: tensors moe logits")
			}
			o.Checks = append(o.Checks, check)
		}
		return nil
	})
	flags.complete("checks", []string{"tensors", "moe", "logits"}, cobra.ShellCompDirectiveNoFileComp)
	flags.device(&o.Device)
	flags.positive(&o.Tokens, "tokens", "the number of random tokens")
	plain.Uint64Var(&o.Seed, "seed", 0, "the seed of the random input")
	flags.number("tolerance", "the greatest relative L2 error that passes", func(x float64) { o.Tolerance = x })
	plain.BoolVar(&o.Quantized, "quantized", false, "B is a cast or quantised copy of A: allow each weight its rounding, and nothing else")
	plain.StringVar(&o.Dump, "dump", "", "write A's inputs and outputs to `FILE`, for a later --expect")
	plain.StringVar(&files.junit, "junit", "", "write a JUnit report to `FILE`")
	plain.StringVar(&files.html, "html", "", "write a self-contained HTML report to `FILE`")
	return comparisonCommand(t, cmd, &o, &files)
}

type reportFiles struct{ junit, html string }

func comparisonCommand(t *terminal, cmd *cobra.Command, o *moeckpt.VerifyOptions, files *reportFiles) *cobra.Command {
	flags := flagSet{cmd}
	cmd.Flags().BoolVar(&o.WithOptimizer, "with-optimizer", false, "compare the optimizer's state and the counters too")
	flags.source(&o.OpenOptions)
	flags.heading("Running")
	cmd.Flags().StringVar(&o.Part, "part", "", "check only the share `I/N` of the layers (I from 0), or auto under Slurm, Kubernetes or torchrun")
	flags.limits(&o.Jobs, &o.MaxMemory)
	flags.output(t)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("tolerance") && o.Tolerance <= 0 {
			return fmt.Errorf("--tolerance %g: want a positive number", o.Tolerance)
		}
		if err := files.check(o); err != nil {
			return err
		}
		o.Progress = t.report
		report, err := moeckpt.Verify(cmd.Context(), args[0], append(args, "")[1], *o)
		if err != nil {
			return err
		}
		// The result is shown first: a bad path for a file should not cost the run.
		err = errors.Join(t.result(report, report.WriteText), writeFile(files.junit, report.WriteJUnit), writeFile(files.html, report.WriteHTML))
		if err == nil && !report.OK() {
			return errDifferent
		}
		return err
	}
	return cmd
}

// check refuses paths under which a report would replace another output, or anything but a report.
func (f reportFiles) check(o *moeckpt.VerifyOptions) error {
	flags, paths := []string{"--junit", "--html", "--dump", "--expect"}, []string{f.junit, f.html, o.Dump, o.Expect}
	for i, report := range paths[:2] {
		for j := i + 1; j < len(paths); j++ {
			if report != os.DevNull && store.Same(report, paths[j]) {
				return fmt.Errorf("%s and %s name the same file, %s; choose another name", flags[i], flags[j], report)
			}
		}
	}
	return cmp.Or(checkReportPath("--junit", f.junit), checkReportPath("--html", f.html))
}

// checkReportPath lets a report replace only one of ours, so that a slip of the finger costs nothing.
func checkReportPath(flag, path string) error {
	if info, err := store.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return nil //nolint:nilerr // There is nothing to lose, and writing reports a bad path.
	}
	head, err := store.ReadFile(path, 64<<10)
	ours := bytes.Contains(head, []byte("<title>moeckpt verify: ")) || bytes.Contains(head, []byte(`classname="moeckpt.checks"`))
	if err == nil && (!ours || head[0] != '<') {
		return fmt.Errorf("%s %s: the file exists and is no report of moeckpt, so it is not replaced; choose another name", flag, path)
	}
	return err
}

// writeFile does nothing if no path was given.
func writeFile(path string, write func(io.Writer) error) error {
	if path == "" {
		return nil
	}
	return store.WriteFile(path, write)
}
