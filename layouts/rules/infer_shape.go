package rules

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/tensor"
)

// inferShapes returns the logical tensors from which the rules would make the stored ones. It trusts
// the first expert's shards; bind then checks every stored tensor against the result.
func (r *reader) inferShapes() (map[string]tensor.Shape, error) {
	groups, shards := r.storedGroups(), 0
	parts := make([][]tensor.Shape, len(groups))
	for i, g := range groups {
		var err error
		if parts[i], err = r.inferGroup(g); err == nil {
			shards, err = r.countShards(shards, g, r.grid)
		}
		if err != nil {
			return nil, g.errorf(err)
		}
	}
	shapes := map[string]tensor.Shape{}
	for i, g := range groups {
		for part, shape := range parts[i] {
			for expert := range g.experts {
				name := g.logicalName(part, expert)
				if _, taken := shapes[name]; taken {
					return nil, g.at.errorf("%s is stored under two names", name)
				}
				shapes[name] = shape
			}
		}
	}
	return shapes, nil
}

// storedGroups groups the stored names, and counts each group's experts by the highest number in them.
func (r *reader) storedGroups() []*group {
	var groups []*group
	known := map[groupKey]*group{}
	for _, name := range slices.Sorted(maps.Keys(r.members)) {
		m := r.members[name]
		if m.isOffset {
			continue
		}
		if known[m.key()] == nil {
			known[m.key()], groups = m.group, append(groups, m.group)
		}
		known[m.key()].experts = max(known[m.key()].experts, m.expert+1)
	}
	for _, g := range groups {
		for i := 0; g.renames && i < len(g.forms); i++ {
			if _, noted := r.note.Shapes[g.forms[i].logical[0].fill(g.words, 0)]; noted {
				g.form = &g.forms[i]
			}
		}
	}
	return groups
}

// inferGroup counts a group's experts, and returns the shape of each tensor that it fuses.
func (r *reader) inferGroup(g *group) ([]tensor.Shape, error) {
	first, stackedExperts, err := r.storedShape(g, 0, rank{})
	if err != nil {
		return nil, err
	}
	switch {
	case g.stacksExperts():
		g.experts = stackedExperts * r.grid[ep]
	case g.form.stored[0].expert == localExpert:
		g.experts *= r.grid[ep]
	}
	s, err := resolveRule(g, r.grid, r.params, len(first))
	if err != nil {
		return nil, err
	}
	whole, err := r.joinedShape(s, len(first))
	if err != nil {
		return nil, err
	}
	shapes, err := s.unfuse(whole)
	if err != nil || !g.padded() {
		return shapes, err
	}
	return shapes, r.dropPadding(s, shapes)
}

// joinedShape returns the shape of all of a group's shards laid together, padding included.
func (r *reader) joinedShape(s *resolvedRule, dimensions int) (tensor.Shape, error) {
	whole, err := r.shardShape(s, rank{}, dimensions)
	if err != nil {
		return nil, err
	}
	for _, d := range s.resolvedSplits {
		for _, at := range r.grid.along(rank{}, d.over)[1:] {
			shape, err := r.shardShape(s, at, dimensions)
			if err != nil {
				return nil, err
			}
			whole[d.axis] += shape[d.axis]
		}
	}
	return whole, whole.Check()
}

// shardShape returns the shape of one rank's shard before it was cut into parts.
func (r *reader) shardShape(s *resolvedRule, at rank, dimensions int) (tensor.Shape, error) {
	var whole tensor.Shape
	for part := range s.form.stored {
		shape, _, err := r.storedShape(s.group, part, at)
		switch {
		case err != nil:
			return nil, err
		case len(shape) != dimensions:
			return nil, fmt.Errorf("%s: %s has %d dimensions, unlike the other shards", r.dir.Path(r.file.name(r.grid, at)), s.storedName(part, 0, 1), len(shape))
		case part == 0:
			whole = shape
		default:
			whole[s.cutAxis] += shape[s.cutAxis]
		}
	}
	return whole, whole.Check()
}

// storedShape returns the shape of a part of the first expert's shard, with stacking and
// transposing undone, and the number of experts if they are stacked.
func (r *reader) storedShape(g *group, part int, at rank) (shape tensor.Shape, experts int, err error) {
	view, err := r.view(r.file.name(r.grid, at), g.storedName(part, 0, 1))
	if err != nil {
		return nil, 0, err
	}
	leading := min(len(r.stacked(g.varies())), 1)
	if g.stacksExperts() {
		leading++
	}
	if len(view.Shape) < leading || g.transpose && len(view.Shape) < leading+2 {
		return nil, 0, fmt.Errorf("%v: shape %v has too few dimensions for this rule", view, view.Shape)
	}
	if g.stacksExperts() {
		experts = view.Shape[leading-1]
	}
	shape = slices.Clone(view.Shape[leading:])
	if g.transpose {
		slices.Reverse(shape[len(shape)-2:])
	}
	return shape, experts, nil
}

func (s *resolvedRule) unfuse(whole tensor.Shape) ([]tensor.Shape, error) {
	if len(s.form.logical) == 1 {
		return []tensor.Shape{whole}, nil
	}
	lengths, err := divide(whole[s.chunkAxis], s.chunks)
	shapes := make([]tensor.Shape, len(lengths))
	for part, length := range lengths {
		shapes[part] = slices.Clone(whole)
		shapes[part][s.chunkAxis] = length
	}
	return shapes, err
}

// dropPadding shortens the padded axes of shapes to their true lengths.
func (r *reader) dropPadding(s *resolvedRule, shapes []tensor.Shape) error {
	padding := totalElements(shapes)
	for i, d := range s.resolvedSplits {
		if d.pad == 0 {
			continue
		}
		size, err := r.trueLength(s, s.splits[i].size, d.axis)
		if err != nil {
			return fmt.Errorf("padding hides the length of axis %d, and %w", d.axis, err)
		}
		if size < 0 || size > shapes[0][d.axis] {
			return fmt.Errorf("%s is %d, but the shards have only %d on axis %d, padding included", cmp.Or(s.splits[i].size.param, "size"), size, shapes[0][d.axis], d.axis)
		}
		for part, shape := range shapes {
			if shape[d.axis] = size; d.axis == s.chunkAxis && part > 0 {
				shape[d.axis] = size / s.chunks[0] * s.chunks[part]
			}
		}
	}
	if padding -= totalElements(shapes); padding > 0 {
		dtype := r.files[r.file.name(r.grid, rank{})][s.storedName(0, 0, 1)].DType
		rule := "padding"
		if s.padsVocabulary() {
			rule = omit.VocabularyPadding
		}
		r.omit(rule, s.logicalName(0, 0), int64(padding*s.experts*dtype.Size()))
	}
	return nil
}

// trueLength prefers --set to the note, since training may have put padding rows to use.
func (r *reader) trueLength(s *resolvedRule, size quantity, axis int) (int, error) {
	name := s.logicalName(0, 0)
	if axis >= len(r.note.Shapes[name]) {
		return r.params.lookup(size)
	}
	written := r.note.Shapes[name][axis]
	if stated, ok := r.params.set[size.param]; ok && stated < written {
		return 0, fmt.Errorf("--set %s=%d would lose some of the %d that were written", size.param, stated, written)
	} else if ok {
		return stated, nil
	}
	if other, ok := r.params.inConfig(size.param); ok && other != written {
		r.warnf("%s: the config says %s is %d, but it was written with %d; --set %[2]s=N overrides that", name, size.param, other, written)
	}
	return written, nil
}

func totalElements(shapes []tensor.Shape) int {
	total := 0
	for _, shape := range shapes {
		total += shape.Elements()
	}
	return total
}
