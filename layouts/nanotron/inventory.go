package nanotron

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// Limits on a directory tree, which symbolic links could make endless.
const (
	maxDepth   = 16
	maxEntries = 200_000
)

// weightFile is one rank's share of a parameter.
type weightFile struct {
	name     fileName
	view     tensor.View // under the parameter's name
	metadata map[string]string
}

// inventory is what a checkpoint's directories hold.
type inventory struct {
	// weights lists each parameter's files in the order of their ranks, with none missing.
	weights map[string][]weightFile
	omitted []layouts.Omission
	grid    layouts.Grid
	doubled bool
}

var trainingState = []struct{ dir, rule string }{
	{optimizerDir, omit.OptimizerState}, {schedulerDir, schedulerRule}, {"random", "random state"},
}

func takeInventory(ctx context.Context, dir layouts.Dir) (*inventory, error) {
	if !dir.Has(weightsDir) {
		return nil, fmt.Errorf("%s is missing; a nanotron checkpoint keeps its weights there", dir.Path(weightsDir))
	}
	inv := &inventory{weights: map[string][]weightFile{}}
	tree := walker{ctx: ctx, dir: dir}
	var names []fileName
	err := tree.walk(weightsDir, func(file string, size int64) error {
		if name, ok := parseFileName(file); ok {
			names = append(names, name)
		} else if strings.HasSuffix(file, ".safetensors") {
			return fmt.Errorf("%s: nanotron gives no weight file such a name, yet may take it for a shard; keep other files outside %s/", dir.Path(file), weightsDir)
		} else {
			inv.omitted = append(inv.omitted, layouts.Omission{Rule: "not a weight file", Name: file, Bytes: size})
		}
		return nil
	})
	for _, state := range trainingState {
		if err == nil && dir.Has(state.dir) {
			err = tree.walk(state.dir, func(file string, size int64) error {
				inv.omitted = append(inv.omitted, layouts.Omission{Rule: state.rule, Name: file, Bytes: size, Optimizer: state.dir == optimizerDir})
				return nil
			})
		}
	}
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(names, func(a, b fileName) int {
		return cmp.Or(cmp.Compare(a.parameter, b.parameter), cmp.Compare(a.shard().index, b.shard().index))
	})
	if err := cmp.Or(inv.findGrid(dir, names), checkRanks(dir, names)); err != nil {
		return nil, err
	}
	for _, name := range names {
		if err := cmp.Or(ctx.Err(), inv.read(dir, name)); err != nil {
			return nil, err
		}
	}
	return inv, nil
}

// findGrid requires all shards to come from one save. nanotron would mix in those of another.
func (inv *inventory) findGrid(dir layouts.Dir, names []fileName) error {
	var first, firstExpert fileName
	for _, name := range names {
		if !name.sharded() {
			continue
		}
		if first = cmp.Or(first, name); name.pp.of != first.pp.of || name.tp.of != first.tp.of || name.doubled != first.doubled {
			return staleError(dir, first, name)
		}
		if name.ep.of > 0 {
			if firstExpert = cmp.Or(firstExpert, name); name.ep.of != firstExpert.ep.of {
				return staleError(dir, firstExpert, name)
			}
		}
	}
	inv.grid = layouts.Grid{TP: max(first.tp.of, 1), PP: max(first.pp.of, 1), EP: max(firstExpert.ep.of, 1)}
	inv.doubled = first.doubled
	return nil
}

// checkRanks requires exactly one file for each rank of each parameter. names is sorted.
func checkRanks(dir layouts.Dir, names []fileName) error {
	for len(names) > 0 {
		first, count := names[0], names[0].shard().of
		for i := 0; i < count || i < len(names) && names[i].parameter == first.parameter; i++ {
			switch {
			case i == len(names) || names[i].parameter != first.parameter || names[i].shard().index > i:
				return fmt.Errorf("%s is missing", dir.Path(first.withShard(i).path()))
			case i > 0 && (i >= count || names[i] != first.withShard(i)):
				return staleError(dir, names[i-1], names[i])
			}
		}
		names = names[count:]
	}
	return nil
}

func staleError(dir layouts.Dir, a, b fileName) error {
	return fmt.Errorf("%s and %s come from different saves; give each save a directory of its own", dir.Path(a.path()), b.path())
}

func (inv *inventory) read(dir layouts.Dir, name fileName) error {
	file, err := dir.Open(name.path())
	if err != nil {
		return err
	}
	header, err := safetensors.Read(file)
	if err != nil {
		return err
	}
	if len(header.Tensors) != 1 || header.Tensors[0].Name != tensorKey {
		return fmt.Errorf("%s: want one tensor, named %q, and nothing else", file.Name(), tensorKey)
	}
	view := header.Tensors[0]
	view.Name = name.parameter
	if !view.DType.IsFloat() || view.DType.Size() < 2 {
		return fmt.Errorf("%v: dtype %v; want BF16, F16 or F32", view, view.DType)
	}
	inv.weights[name.parameter] = append(inv.weights[name.parameter], weightFile{name, view, header.Metadata})
	return nil
}

// tensors returns the views of all weight files.
func (inv *inventory) tensors() (views []tensor.View) {
	for _, name := range slices.Sorted(maps.Keys(inv.weights)) {
		for _, file := range inv.weights[name] {
			views = append(views, file.view)
		}
	}
	return views
}

// walker visits files through symbolic links. It skips hidden entries, which editors and file managers leave.
type walker struct {
	ctx     context.Context
	dir     layouts.Dir
	entries int
}

func (w *walker) walk(name string, visit func(file string, size int64) error) error {
	if w.entries++; w.entries > maxEntries || strings.Count(name, "/") > maxDepth {
		return fmt.Errorf("%s: the limits are %d entries and %d levels of directories", w.dir.Path(name), maxEntries, maxDepth)
	}
	info, err := w.dir.Stat(name)
	if err = cmp.Or(w.ctx.Err(), err); err != nil {
		return err
	}
	if !info.IsDir() {
		return visit(name, info.Size())
	}
	entries, err := w.dir.List(name)
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return strings.HasPrefix(entry.Name(), ".") })
	for i := 0; err == nil && i < len(entries); i++ {
		err = w.walk(path.Join(name, entries[i].Name()), visit)
	}
	return err
}
