package rules

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// resolvedRule is a group's rule with its parameters and negative axes resolved. It builds the placement expressions.
type resolvedRule struct {
	*group
	grid           grid
	fill           filler
	shapes         []tensor.Shape // of each fused tensor
	chunkAxis      int
	chunks         []int
	resolvedSplits []resolvedSplit
	cutAxis        int
	cutRatio       []int
}

// resolvedSplit is a split with its parameters and its axis resolved.
type resolvedSplit struct {
	axis          int
	over          []axis
	multiple, pad int
}

// resolveRule resolves a group's rule for tensors with this many dimensions. The caller sets shapes.
func resolveRule(g *group, sizes grid, p *params, dimensions int) (s *resolvedRule, err error) {
	s = &resolvedRule{group: g, grid: sizes}
	index := func(axis int) int {
		if axis < -dimensions || axis >= dimensions {
			err = fmt.Errorf("a tensor of %d dimensions has no axis %d", dimensions, axis)
			return 0
		}
		return (axis + dimensions) % dimensions
	}
	value := func(q quantity) (n int) {
		if err == nil {
			n, err = p.value(q)
		}
		return n
	}
	for _, split := range g.splits {
		d := resolvedSplit{index(split.axis), split.over, value(split.multiple), value(split.pad)}
		if err == nil && slices.ContainsFunc(s.resolvedSplits, func(other resolvedSplit) bool { return other.axis == d.axis }) {
			err = fmt.Errorf("axis %d is split twice; list both grid axes in one `over`", d.axis)
		}
		s.resolvedSplits = append(s.resolvedSplits, d)
	}
	if g.chunks != nil {
		s.chunkAxis = index(g.chunkAxis())
	}
	if g.cutRatio != nil {
		s.cutAxis = index(g.cutAxis)
	}
	if err == nil {
		s.chunks, err = p.ratio(g.chunks)
	}
	if err == nil {
		s.cutRatio, err = p.ratio(g.cutRatio)
	}
	return s, err
}

func (s *resolvedRule) expertsPerRank() int {
	if !s.hasExperts() {
		return 1
	}
	return s.experts / s.grid[ep]
}

// placements returns what one rank stores of the group.
func (s *resolvedRule) placements(at rank) []shard.Placement {
	perRank, first := s.expertsPerRank(), 0
	if s.hasExperts() {
		first = at[ep] * perRank
	}
	experts := make([][]shard.Placement, perRank)
	for i := range experts {
		for part, e := range cutInRatio(s.shard(first+i, at), s.cutAxis, s.cutRatio) {
			if s.transpose {
				e = shard.Transpose(e)
			}
			experts[i] = append(experts[i], shard.Placement{Name: s.storedName(part, first+i, perRank), Expr: e})
		}
	}
	if s.stacksExperts() {
		return stackEach(experts)
	}
	return slices.Concat(experts...)
}

// shard returns a rank's share of each chunk, joined again.
func (s *resolvedRule) shard(expert int, at rank) shard.Expr {
	var chunks []shard.Expr
	for part, shape := range s.shapes {
		chunks = append(chunks, shard.Param(s.logicalName(part, expert), shape))
	}
	if len(chunks) == 1 {
		chunks = cutInRatio(chunks[0], s.chunkAxis, s.chunks)
	}
	for i := range chunks {
		for _, d := range s.resolvedSplits {
			chunks[i] = s.pad(chunks[i], s.scaled(d, i), expert, i)
		}
		for _, d := range s.resolvedSplits {
			chunks[i] = s.scaled(d, i).take(chunks[i], s.grid, at)
		}
	}
	if len(chunks) == 1 {
		return chunks[0]
	}
	return shard.Concat(s.chunkAxis, chunks...)
}

// scaled multiplies a split's units by the chunk's share of the ratio, so that every shard keeps the ratio.
func (s *resolvedRule) scaled(d resolvedSplit, chunk int) resolvedSplit {
	if d.axis == s.chunkAxis {
		d.multiple, d.pad = d.multiple*s.chunks[chunk], d.pad*s.chunks[chunk]
	}
	return d
}

// pad lengthens a chunk until each rank's share is a multiple of d.pad.
func (s *resolvedRule) pad(e shard.Expr, d resolvedSplit, expert, chunk int) shard.Expr {
	if e.Err() != nil || d.pad == 0 {
		return e
	}
	if d.pad > maxNumber {
		return shard.Invalid(fmt.Errorf("padding to a multiple of %d; the limit is %d", d.pad, maxNumber))
	}
	shape, unit := slices.Clone(e.Shape()), s.grid.count(d.over)*d.pad
	if shape[d.axis] = (unit - shape[d.axis]%unit) % unit; shape[d.axis] == 0 {
		return e
	}
	if expert > 0 {
		return shard.Concat(d.axis, e, shard.Zeros(shape))
	}
	name := s.logicalName(min(chunk, len(s.shapes)-1), 0)
	return shard.Concat(d.axis, e, s.fill(gap{name, chunk, d.axis, s.padsVocabulary()}, shape))
}

// take returns a rank's share of e.
func (d resolvedSplit) take(e shard.Expr, sizes grid, at rank) shard.Expr {
	if e.Err() != nil {
		return e
	}
	index, ranks, length := sizes.index(at, d.over), sizes.count(d.over), e.Shape()[d.axis]
	switch {
	case d.multiple > 0:
		return shard.SplitUneven(e, d.axis, index, ranks, d.multiple)
	case length%ranks != 0:
		return shard.Invalid(layouts.CheckDivides(timesOf(d.over), ranks, length, fmt.Sprintf("(axis %d of shape %v)", d.axis, e.Shape())))
	}
	return shard.Split(e, d.axis, index, ranks)
}

// starts returns the index at which each rank's share of a split begins.
func (s *resolvedRule) starts(d resolvedSplit) []int {
	var starts []int
	whole, next := s.pad(shard.Zeros(s.shapes[0]), d, 1, 0), 0
	for _, at := range s.grid.along(rank{}, d.over) {
		starts = append(starts, next)
		next += d.take(whole, s.grid, at).Shape()[d.axis]
	}
	return starts
}

func cutInRatio(e shard.Expr, axis int, ratio []int) []shard.Expr {
	if len(ratio) == 1 || e.Err() != nil {
		return slices.Repeat([]shard.Expr{e}, len(ratio))
	}
	lengths, err := divide(e.Shape()[axis], ratio)
	if err != nil {
		return cutInRatio(shard.Invalid(fmt.Errorf("axis %d of shape %v: %w", axis, e.Shape(), err)), axis, ratio)
	}
	parts, start := make([]shard.Expr, len(ratio)), 0
	for i, length := range lengths {
		parts[i], start = shard.Slice(e, axis, start, length), start+length
	}
	return parts
}

// stackEach stacks the placements that have the same index in each list.
func stackEach(lists [][]shard.Placement) []shard.Placement {
	stacked := slices.Clone(lists[0])
	for i := range stacked {
		parts := make([]shard.Expr, len(lists))
		for j, list := range lists {
			parts[j] = list[i].Expr
		}
		stacked[i].Expr = shard.Stack(parts...)
	}
	return stacked
}
