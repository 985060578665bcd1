//go:build linux

package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

//go:embed peers/*.py rules.yaml
var assets embed.FS

// An input says how to make the source of a case.
type input struct {
	// model or preset is what synth makes.
	model  config
	preset string
	// training has the flags with which synth adds optimizer state.
	training string
	// sparse leaves holes for weights, so that the input takes no room.
	sparse bool
	// convert is a command that gives the model another form.
	convert string
	// pair is the command that makes the checkpoint to verify it against.
	pair string
	// adapterRank, if set, puts an adapter on all its experts in adapterDir.
	adapterRank int
	// fsdpRanks, if set, makes it the float32 checkpoint of that many FSDP ranks.
	fsdpRanks int
}

// A workspace is the directory in which every command runs.
type workspace struct {
	options
	current *input
	// needed is the size of the current input without replicas: what any converter must read.
	needed int64
}

// What a workspace holds, besides the assets.
const (
	synthDir     = "synth"
	sourceDir    = "source"
	pairDir      = "pair"
	adapterDir   = "adapter"
	outputDir    = "output"
	referenceDir = "reference" // our first output, which cp copies
	configFile   = "config.json"
)

func newWorkspace(o options) (w *workspace, err error) {
	for _, program := range []*string{&o.moeckpt, &o.python} {
		if strings.Contains(*program, "/") {
			if *program, err = filepath.Abs(*program); err != nil {
				return nil, err
			}
		}
	}
	if o.dir, err = os.MkdirTemp(o.dir, "moeckpt-bench-"); err != nil {
		return nil, err
	}
	return &workspace{options: o}, os.CopyFS(o.dir, assets)
}

func (w *workspace) path(names ...string) string {
	return filepath.Join(w.dir, filepath.Join(names...))
}

// remove deletes directories. One core would take seconds to free their pages.
func (w *workspace) remove(dirs ...string) (err error) {
	for _, dir := range dirs {
		err = errors.Join(err, w.eachFile(dir, os.Remove), os.RemoveAll(w.path(dir)))
	}
	return err
}

// eachFile acts in parallel on the files of a directory, if it exists.
func (w *workspace) eachFile(dir string, act func(path string) error) error {
	files, err := listFiles(w.path(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var group errgroup.Group
	group.SetLimit(64)
	for name := range files {
		group.Go(func() error { return act(w.path(dir, name)) })
	}
	return errors.Join(err, group.Wait())
}

// command prepares a program with the words of line, and then more, as its arguments.
func (w *workspace) command(ctx context.Context, program, line string, more ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, slices.Concat(strings.Fields(line), more)...)
	cmd.Dir = w.dir
	w.log(cmd)
	return cmd
}

// log shows a step under -v.
func (w *workspace) log(step any) {
	if w.verbose {
		fmt.Fprintln(os.Stderr, time.Now().Format("15:04:05.00"), step)
	}
}

// write prepares a moeckpt command that writes a checkpoint.
func (w *workspace) write(ctx context.Context, line string, more ...string) *exec.Cmd {
	if !w.disk {
		line += " --no-sync"
	}
	return w.command(ctx, w.moeckpt, line+" --quiet", more...)
}

// prepare puts an input in sourceDir, in place of the last.
func (w *workspace) prepare(ctx context.Context, in *input) (err error) {
	if w.current == in {
		return nil
	}
	modelBytes, err := w.synth(ctx, in)
	switch {
	case err != nil:
	case in.adapterRank > 0:
		err = errors.Join(writeAdapter(w.sized(in.model), in.adapterRank, w.path(adapterDir)), os.Rename(w.path(synthDir), w.path(sourceDir)))
	case in.fsdpRanks > 0:
		modelBytes *= 2
		err = writeDCP(w.path(synthDir), w.path(sourceDir), in.fsdpRanks)
	case in.convert != "":
		_, err = output(w.write(ctx, in.convert, synthDir, sourceDir))
	default:
		err = os.Rename(w.path(synthDir), w.path(sourceDir))
	}
	if err != nil {
		return err
	}
	source, err := listFiles(w.path(sourceDir))
	if err != nil {
		return err
	}
	w.current, w.needed = in, min(modelBytes, source.bytes())
	return w.remove(synthDir)
}

// synth drops the current input, puts the next one's model in synthDir, and returns its size.
func (w *workspace) synth(ctx context.Context, in *input) (int64, error) {
	last := w.current
	w.current = nil
	if err := w.remove(synthDir, adapterDir, pairDir); err != nil {
		return 0, err
	}
	if last != nil && reflect.DeepEqual(*last, input{model: in.model, pair: last.pair}) && !in.sparse && in.training == "" {
		return w.needed, os.Rename(w.path(sourceDir), w.path(synthDir))
	}
	if err := w.remove(sourceDir); err != nil {
		return 0, err
	}
	line := "synth --like " + in.preset
	if in.model != nil {
		if err := writeJSON(w.path(configFile), w.sized(in.model)); err != nil {
			return 0, err
		}
		line += configFile
	}
	if in.training != "" {
		line += " --with-optimizer " + in.training
	}
	if in.sparse {
		line += " --sparse"
	}
	if _, err := output(w.write(ctx, line, synthDir)); err != nil {
		return 0, err
	}
	files, err := listFiles(w.path(synthDir))
	return files.bytes(), err
}

// preparePair puts the current input's pair in pairDir, unless it is there, and returns the size of the two.
func (w *workspace) preparePair(ctx context.Context) (int64, error) {
	if _, err := os.Stat(w.path(pairDir)); err != nil {
		if _, err := output(w.write(ctx, w.current.pair, sourceDir, pairDir)); err != nil {
			return 0, err
		}
		// The first read of fresh pages is the slowest, so it is made here, before any contestant is timed.
		if _, err := w.runLoop(ctx, "read", sourceDir, pairDir); err != nil {
			return 0, err
		}
	}
	source, errSource := listFiles(w.path(sourceDir))
	pair, errPair := listFiles(w.path(pairDir))
	return source.bytes() + pair.bytes(), errors.Join(errSource, errPair)
}

// warmUp has the driver compile the kernels, which it does once on a machine.
func (w *workspace) warmUp(ctx context.Context) error {
	const dir = "tiny"
	if _, err := output(w.write(ctx, "synth --like tiny", dir)); err != nil {
		return err
	}
	_, err := output(w.command(ctx, w.moeckpt, "verify --device "+w.device, dir, dir))
	return err
}

func (w *workspace) sized(model config) config {
	if w.small {
		return model.shrunk()
	} else if w.layers > 0 {
		return model.atMost(w.layers)
	}
	return model
}

func writeJSON(path string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o666)
}

// fileSizes maps paths within a directory to their sizes.
type fileSizes map[string]int64

func (f fileSizes) bytes() (total int64) {
	for _, size := range f {
		total += size
	}
	return total
}

func listFiles(dir string) (fileSizes, error) {
	files := fileSizes{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			files[path] = info.Size()
		}
		return err
	})
	return files, err
}
