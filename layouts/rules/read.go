package rules

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// reader holds the state of one Open.
type reader struct {
	*Layout
	dir     layouts.Dir
	result  *layouts.Checkpoint
	note    note
	params  *params
	numbers map[string][]int                  // the numbers in each file's name, by path
	files   map[string]map[string]tensor.View // by path, then by name
	members map[string]member                 // by stored name
	grid    grid
}

// Open implements layouts.Layout. Beside the headers, it reads the offset tensors to check them.
func (l *Layout) Open(ctx context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	r := &reader{Layout: l, dir: dir, result: &layouts.Checkpoint{Layout: l.name}}
	stated, err := r.readHints(hints)
	if err != nil {
		return nil, err
	}
	if err := r.readFiles(ctx); err != nil {
		return nil, err
	}
	if err := r.inferGrid(stated); err != nil {
		return nil, err
	}
	shapes, err := r.inferShapes()
	if err != nil {
		return nil, err
	}
	matched, err := l.match(shapes)
	if err != nil {
		return nil, err
	}
	if err := r.bind(matched, hints.Config); err != nil {
		return nil, err
	}
	if r.result.Modules, err = r.rankModules(matched); err != nil {
		return nil, err
	}
	r.result.Grid, r.result.Dialect.Set = r.grid.public(), r.settings(hints.Set)
	return r.result, nil
}

// readHints returns the grid sizes that --set states.
func (r *reader) readHints(hints layouts.Hints) (stated grid, err error) {
	if len(hints.Note) > 0 {
		if err := json.Unmarshal(hints.Note, &r.note); err != nil {
			return stated, fmt.Errorf("%s: %w", r.dir.Path("moeckpt.json"), err)
		}
	}
	// The values that a checkpoint was written with win: when resharding, --set means the target.
	set := map[string]string{}
	maps.Copy(set, hints.Set)
	maps.Copy(set, r.note.Set)
	var others []string
	if r.params, others, err = r.newParams(set, hints.Config); err != nil {
		return stated, err
	}
	for _, name := range others {
		_, given := hints.Set[name]
		switch i := slices.Index(namesOf(r.axes), name); {
		case i >= 0:
			if stated[r.axes[i]], err = parseNumber(set[name], 1); err != nil {
				return stated, fmt.Errorf("--set %s: %w", name, err)
			}
		case given && !hints.Plain: // With Plain, the name may belong to the target's rule file.
			valid := append(slices.Sorted(maps.Keys(r.defaults)), namesOf(r.axes)...)
			return stated, fmt.Errorf("--set %s: %s has no such parameter; valid: %s", name, r.name, strings.Join(valid, " "))
		}
	}
	return stated, nil
}

// settings returns the parameters that reading used, and any others of this rule file that --set gave.
func (r *reader) settings(given map[string]string) map[string]string {
	set := map[string]string{}
	for name, value := range given {
		if _, declared := r.defaults[name]; declared || slices.Contains(namesOf(r.axes), name) {
			set[name] = value
		}
	}
	maps.Copy(set, r.params.settings())
	if len(set) == 0 {
		return nil
	}
	return set
}

func (r *reader) warnf(format string, args ...any) {
	r.result.Warnings = append(r.result.Warnings, fmt.Sprintf(format, args...))
}

func (r *reader) omit(rule, name string, bytes int64) {
	r.result.Omitted = append(r.result.Omitted, layouts.Omission{Rule: rule, Name: name, Bytes: bytes})
}

// readFiles reads the header of every rank's file, and finds each stored name's rule.
func (r *reader) readFiles(ctx context.Context) error {
	open, err := r.findFiles()
	if err != nil {
		return err
	}
	r.files, r.members = map[string]map[string]tensor.View{}, map[string]member{}
	for _, path := range slices.Sorted(maps.Keys(r.numbers)) {
		if err := ctx.Err(); err != nil {
			return err
		}
		file, err := open(path)
		if err != nil {
			return err
		}
		views, omitted, err := r.readFile(file)
		if err != nil {
			return err
		}
		r.result.Omitted = append(r.result.Omitted, omitted...)
		r.files[path] = make(map[string]tensor.View, len(views))
		for _, view := range views {
			r.files[path][view.Name] = view
			if _, known := r.members[view.Name]; known {
				continue
			}
			if r.members[view.Name], err = r.findRule(view.Name, (*rule).byStoredName); err != nil {
				return fmt.Errorf("%s: %w", file.Name(), err)
			}
		}
	}
	return nil
}

// findFiles fills r.numbers, and returns a function that opens those paths.
func (r *reader) findFiles() (open func(string) (tensor.File, error), err error) {
	if info, err := r.dir.Stat("."); err == nil && !info.IsDir() && len(r.file.axes) == 0 {
		r.numbers = map[string][]int{r.file.text: nil}
		return func(string) (tensor.File, error) { return r.dir.Open(".") }, nil
	}
	if r.numbers, err = r.file.find(r.dir); err != nil {
		return nil, err
	}
	if len(r.numbers) == 0 {
		return nil, fmt.Errorf("%s: no file is named like %s, as %s expects", r.dir.Path("."), r.file.text, r.name)
	}
	entries, err := r.dir.List(".")
	for _, entry := range entries {
		name := entry.Name()
		info, err := r.dir.Stat(name)
		if err == nil && !info.IsDir() && !r.file.segments[0].MatchString(name) && !isReserved(name) {
			r.omit("not a rank's file", name, info.Size())
		}
	}
	return r.dir.Open, err
}

// isReserved reports whether a path is one of those that moeckpt keeps beside a checkpoint.
func isReserved(path string) bool {
	return strings.HasPrefix(strings.ToLower(strings.TrimPrefix(path, ".")), "moeckpt")
}

// bind requires the files to hold exactly what splitting the logical tensors would put there.
func (r *reader) bind(m *matching, config *model.Config) error {
	pads := padReader{}
	files, err := r.rankFiles(m, r.grid, r.params, pads.fill)
	if err != nil {
		return err
	}
	var binder shard.Binder
	for _, file := range files {
		views := maps.Clone(r.files[file.path])
		for _, offsets := range file.offsets {
			if err := r.checkOffsets(file.path, offsets); err != nil {
				return err
			}
			delete(views, offsets.name)
		}
		stored := make(map[string]*shard.Stored, len(views))
		for _, name := range slices.Sorted(maps.Keys(views)) {
			stored[name] = shard.StoredView(views[name])
			r.result.Tensors = append(r.result.Tensors, views[name])
		}
		if err := binder.Bind(r.dir.Path(file.path), stored, file.placements); err != nil {
			return fmt.Errorf("%w (by %s at %v%s)", err, r.name, r.grid.public(), r.params.describe())
		}
	}
	values, err := binder.Values()
	if err != nil {
		return err
	}
	r.result.Model = &model.Model{Values: values, Padding: map[model.Role]shard.Value{}}
	err = r.takePadding(r.result.Model, pads, config)
	r.result.Model.Carried = slices.Sorted(maps.Keys(values))
	return err
}

// checkOffsets refuses stored offsets that contradict the shards' sizes: the framework would look up the wrong rows.
func (r *reader) checkOffsets(path string, want offsetTensor) error {
	view, err := r.view(path, want.name)
	if err != nil {
		return err
	}
	if !view.Shape.Equal(want.shape) || view.DType != tensor.I32 && view.DType != tensor.I64 {
		return fmt.Errorf("%v: %v of shape %v, want I32 of shape %v", view, view.DType, view.Shape, want.shape)
	}
	block, err := shard.Load(shard.StoredView(view), view.DType)
	if err != nil {
		return err
	}
	var starts []int
	for element := range slices.Chunk(block.Data, view.DType.Size()) {
		if view.DType == tensor.I32 {
			starts = append(starts, int(int32(binary.LittleEndian.Uint32(element))))
		} else {
			starts = append(starts, int(binary.LittleEndian.Uint64(element)))
		}
	}
	if !slices.Equal(starts, want.starts) {
		return fmt.Errorf("%v: the shards are said to start at %v, but their sizes say %v", view, starts, want.starts)
	}
	r.omit("shard offsets", view.String(), view.Size())
	return nil
}

func (r *reader) view(path, name string) (tensor.View, error) {
	view, ok := r.files[path][name]
	if !ok {
		return view, fmt.Errorf("%s: %s is missing", r.dir.Path(path), name)
	}
	return view, nil
}
