//go:build linux

package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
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
	// adapterRank, if set, puts an adapter on all its experts in adapterDir.
	adapterRank int
	// fsdpRanks, if set, makes it the float32 checkpoint of that many FSDP ranks. cp then copies it, and not the smaller output.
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

func (w *workspace) remove(names ...string) (err error) {
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(w.path(name)))
	}
	return err
}

// command prepares a program with the words of line, and then more, as its arguments.
func (w *workspace) command(ctx context.Context, program, line string, more ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, slices.Concat(strings.Fields(line), more)...)
	cmd.Dir = w.dir
	return cmd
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
	w.current = nil
	if err := w.remove(sourceDir, synthDir, adapterDir); err != nil {
		return err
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

// synth writes the input's model and returns its size.
func (w *workspace) synth(ctx context.Context, in *input) (int64, error) {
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

func (w *workspace) sized(model config) config {
	if w.small {
		return model.shrunk()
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
