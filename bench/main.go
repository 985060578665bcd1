//go:build linux

// Command bench measures moeckpt beside its limits, which are a parallel cp and bare loops over the same
// files, and beside Python. It makes its own inputs, alternates the contestants, and prints medians as
// Markdown tables.
//
//	go run ./bench
//	go run ./bench -layers 4 -repeats 1 -run '^verify:' -try 'GOGC=off --jobs 8'
//	go run ./bench -python python3 -run '^hf:(megatron|hf-fused)$'
//	go run ./bench -disk -dir /scratch -run '^(hf|megatron|dist):'
//	go run ./bench -remote -rclone rclone
//
// The main table needs 64 GB in the directory, large:* 40 GB, state:* 35 GB, and the other cases 16 GB.
// On a machine without Go, run a built bench with -moeckpt.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"syscall"
)

type options struct {
	moeckpt, python, rclone, dir, device string
	pattern                              *regexp.Regexp
	variants                             []variant
	repeats, layers                      int
	disk, small, remote, verbose         bool
}

func main() {
	if len(os.Args) > 1 && os.Args[1] == loopCommand {
		exit(runLoop(os.Args[2:], os.Stdout))
	}
	o := options{device: "cpu"}
	if _, err := os.Stat("/dev/nvidiactl"); err == nil {
		o.device = "cuda"
	}
	flag.StringVar(&o.device, "device", o.device, "where to verify: cpu or cuda")
	flag.IntVar(&o.layers, "layers", 0, "cut the models to this many layers; most cases need an even number")
	flag.BoolVar(&o.verbose, "v", false, "show each command as it starts, and each time")
	flag.Func("try", "also run a variant, in a row of its own: `'[NAME=VALUE...] [BINARY] [FLAG...]'` (repeatable)", func(text string) error {
		v, err := parseVariant(text)
		o.variants = append(o.variants, v)
		return err
	})
	flag.StringVar(&o.moeckpt, "moeckpt", "", "the `binary` to measure (default: build this checkout's)")
	flag.StringVar(&o.python, "python", "", "an `interpreter` with torch, safetensors and transformers 5 (default: no peers)")
	flag.StringVar(&o.dir, "dir", "/dev/shm", "the `directory` to work in")
	flag.IntVar(&o.repeats, "repeats", 3, "runs of each contestant")
	flag.BoolVar(&o.disk, "disk", false, "start each run with a cold cache, and time its sync too")
	flag.BoolVar(&o.small, "small", false, "shrink the models, to try the benchmark itself")
	flag.BoolVar(&o.remote, "remote", false, "run the cases of the Hub and S3, against servers on loopback")
	flag.StringVar(&o.rclone, "rclone", "", "the `command` of rclone, with any flags, to run beside those")
	flag.Func("run", "run the cases that match this `regexp` (default: the main table)", func(text string) (err error) {
		o.pattern, err = regexp.Compile(text)
		return err
	})
	list := flag.Bool("list", false, "name the cases and stop")
	flag.Parse()
	if *list {
		for _, c := range allCases() {
			fmt.Printf("%-26s %s\n", c.name, c.command)
		}
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o, os.Stdout)
	stop()
	exit(err)
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func run(ctx context.Context, o options, out io.Writer) error {
	chosen := casesMatching(o.pattern)
	if len(chosen) == 0 && !o.remote || o.repeats < 1 {
		return errors.New("nothing to run; -list names the cases, and -repeats is at least 1")
	}
	w, err := newWorkspace(o)
	if err != nil {
		return err
	}
	defer w.remove(".") //nolint:errcheck // nothing more can be done
	if w.moeckpt == "" {
		// Not in the workspace: /dev/shm is often mounted noexec.
		bin, err := os.MkdirTemp("", "moeckpt-bench-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(bin)
		w.moeckpt = filepath.Join(bin, "moeckpt")
		if _, err := output(exec.CommandContext(ctx, "go", "build", "-o", w.moeckpt, "github.com/moeckpt/moeckpt/cmd/moeckpt")); err != nil {
			return err
		}
	}

	if o.remote {
		return w.measureRemote(ctx, out)
	}
	if o.device == "cuda" {
		if err := w.warmUp(ctx); err != nil {
			return err
		}
	}
	printHeading(out, o)
	var results []*result
	var failures []error
	for _, c := range chosen {
		r, err := w.measure(ctx, c)
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			printRow(out, c.name, "failed")
			failures = append(failures, fmt.Errorf("%s: %w", c.name, err))
			continue
		}
		printResult(out, r, o)
		results = append(results, r)
	}
	printPeers(out, results)
	return errors.Join(failures...)
}
