package rules

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// rankFile is what one file holds. Writing and reading both start from it.
type rankFile struct {
	path       string
	rank       rank // 0 on the axes that are stacked in the file
	placements []shard.Placement
	offsets    []offsetTensor
}

// offsetTensor says where shards start: a scalar, or a vector if ranks are stacked.
type offsetTensor struct {
	name   string
	shape  tensor.Shape
	starts []int
}

// rankFiles returns what each file of a grid holds of the matched tensors.
func (l *Layout) rankFiles(m *matching, sizes grid, p *params, fill filler) ([]*rankFile, error) {
	var files []*rankFile
	for _, at := range sizes.along(rank{}, l.file.axes) {
		files = append(files, &rankFile{path: l.file.name(sizes, at), rank: at})
	}
	owners, shards := map[string]member{}, 0
	for _, g := range m.groups {
		s, err := m.resolve(g, sizes, p)
		if err == nil {
			s.fill = fill
			shards, err = l.countShards(shards, g, sizes)
		}
		if err == nil {
			err = l.addShards(files, s, owners)
		}
		if err == nil {
			err = l.addOffsets(files, s, owners)
		}
		if err != nil {
			return nil, g.errorf(err)
		}
	}
	return files, nil
}

// countShards adds a group's shards, replicas included, to a count, and keeps it within the limits.
func (l *Layout) countShards(count int, g *group, sizes grid) (int, error) {
	if g.experts < 1 || g.experts > maxExperts {
		return 0, fmt.Errorf("%d experts; valid: 1 to %d", g.experts, maxExperts)
	}
	ranks := sizes.count(l.file.axes) * sizes.count(l.stacked(g.varies()))
	if g.hasExperts() {
		ranks /= sizes[ep]
	}
	if count += ranks * g.experts * max(len(g.form.logical), len(g.form.stored)); count > maxShards {
		return 0, fmt.Errorf("the checkpoint has more than %d shards of tensors, which is the limit", maxShards)
	}
	return count, nil
}

// resolve resolves a group's rule for the shapes that were matched.
func (m *matching) resolve(g *group, sizes grid, p *params) (*resolvedRule, error) {
	first := m.shapes[g.logicalName(0, 0)]
	s, err := resolveRule(g, sizes, p, len(first))
	if err != nil {
		return nil, err
	}
	for part := range g.form.logical {
		name := g.logicalName(part, 0)
		shape := m.shapes[name]
		s.shapes = append(s.shapes, shape)
		if part > 0 && !s.inRatio(part) {
			return nil, fmt.Errorf("shape %v and the shape %v of %s are not in the ratio %v on axis %d; give theirs with chunks", first, shape, name, s.chunks, s.chunkAxis)
		}
	}
	if g.hasExperts() {
		err = layouts.CheckDivides(ep.String(), sizes[ep], g.experts, "experts")
	}
	return s, err
}

// inRatio reports whether a fused tensor's length follows the rule's ratio. A merge cuts by that ratio.
func (s *resolvedRule) inRatio(part int) bool {
	first, shape := s.shapes[0], s.shapes[part]
	if len(shape) != len(first) || first[s.chunkAxis]%s.chunks[0] != 0 || shape[s.chunkAxis]%s.chunks[part] != 0 {
		return false
	}
	return first[s.chunkAxis]/s.chunks[0] == shape[s.chunkAxis]/s.chunks[part]
}

func (l *Layout) addShards(files []*rankFile, s *resolvedRule, owners map[string]member) error {
	stacked := l.stacked(s.varies())
	for _, file := range files {
		if !s.storedOn(file.rank) {
			continue
		}
		var ranks [][]shard.Placement
		for _, at := range s.grid.along(file.rank, stacked) {
			ranks = append(ranks, s.placements(at))
		}
		placements := ranks[0]
		if len(stacked) > 0 {
			placements = stackEach(ranks)
		}
		for i, placement := range placements {
			err := placement.Expr.Err()
			if err == nil {
				err = placement.Expr.Shape().Check()
			}
			if err == nil {
				err = l.reserve(placement.Name, member{group: s.group, part: i % len(s.form.stored)}, owners)
			}
			if err != nil {
				return err
			}
		}
		file.placements = append(file.placements, placements...)
	}
	return nil
}

func (l *Layout) addOffsets(files []*rankFile, s *resolvedRule, owners map[string]member) error {
	for i, split := range s.splits {
		if split.offset == nil {
			continue
		}
		name, starts, stacked := split.offset.fill(s.words, 0), s.starts(s.resolvedSplits[i]), l.stacked(split.over)
		if last := starts[len(starts)-1]; last > math.MaxInt32 {
			return fmt.Errorf("the offset %d does not fit in 32 bits", last)
		}
		if err := l.reserve(name, member{group: s.group, part: i, isOffset: true}, owners); err != nil {
			return err
		}
		for _, file := range files {
			offsets := offsetTensor{name: name, shape: tensor.Shape{}}
			for _, at := range s.grid.along(file.rank, stacked) {
				offsets.starts = append(offsets.starts, starts[s.grid.index(at, split.over)])
			}
			if len(stacked) > 0 {
				offsets.shape = tensor.Shape{len(offsets.starts)}
			}
			if s.storedOn(file.rank) {
				file.offsets = append(file.offsets, offsets)
			}
		}
	}
	return nil
}

// reserve gives a stored name to one group, and checks that reading would assign the name to the same group.
func (l *Layout) reserve(name string, want member, owners map[string]member) error {
	switch owner, taken := owners[name]; {
	case !taken:
		owners[name] = want
	case owner == want: // checked already, for another rank
		return nil
	case owner.group != want.group:
		return fmt.Errorf("it would be stored as %s, as would %s by the rule at line %d", name, owner.logicalName(0, 0), owner.at.line)
	}
	got, err := l.findRule(name, (*rule).byStoredName)
	if err != nil {
		return fmt.Errorf("it could not be merged again: %w", err)
	}
	if got.rule != want.rule || got.part != want.part || got.isOffset != want.isOffset || !slices.Equal(got.words, want.words) {
		return fmt.Errorf("it would be stored as %s, which a merge would take for part of %s (line %d)", name, got.logicalName(0, got.expert), got.at.line)
	}
	return nil
}
