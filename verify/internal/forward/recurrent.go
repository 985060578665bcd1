package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// This file has what the recurrent mixers, the delta net and Mamba-2, have in common.

// The stages of a recurrent mixer, beside its norm.
const (
	stageInput       = "input projection"
	stageConvolution = "convolution"
	stageRecurrence  = "recurrence"
	stageOutput      = "output projection"
)

// scanner fails if the device lacks those operations.
func (s *side) scanner() kernels.Scanner {
	scanner, ok := s.Device.(kernels.Scanner)
	if !ok {
		s.failf("%s cannot run this model, since it is no kernels.Scanner", s.Device.Name())
	}
	return scanner
}

// taps reads the weight [channels, 1, length] of a depthwise convolution.
func (s *side) taps(w rankview.Weight, role model.Role, channels, length int) table {
	return table{Values: s.floats(w, role, channels, 1, length), Cols: length}
}

// A section is some rows of a parameter that each rank holds a slice of, next to its slices of other sections.
type section struct {
	name model.Role
	// rows counts those of all ranks.
	rows int
}

// sectioned joins the ranks' shares for diagnosis. Where a parameter has sections, they are joined one by one.
func (b block) sectioned(stages map[model.Role]string, sections map[model.Role][]section) []located {
	in := b.inputs(stageRecurrence)
	var parts []diagnose.Part
	for _, part := range in.Parts {
		if stage, ok := stages[part.Role]; ok {
			part.Stage = stage
		}
		if sections[part.Role] == nil {
			parts = append(parts, part)
		}
		start := 0
		for _, s := range sections[part.Role] {
			rows := s.rows / len(b.Ranks)
			held := lists.Map(b.Ranks, func(_ int, rank rankview.Share) rankview.Weight { return rank[part.Role].Narrow(0, start, rows) })
			parts, start = append(parts, diagnose.Part{Role: s.name, Stage: part.Stage, Weight: rankview.Join(0, held...)}), start+rows
		}
	}
	for i, part := range parts {
		if len(part.Weight.Shape()) == 3 { // a convolution
			parts[i].Weight = part.Weight.Select(1, 0)
		}
	}
	in.Parts = parts
	for _, stage := range []string{stageInput, stageConvolution} {
		fused := slices.DeleteFunc(slices.Clone(parts), func(part diagnose.Part) bool { return part.Stage != stage })
		in.Fused = append(in.Fused, lists.Map(fused, func(_ int, part diagnose.Part) model.Role { return part.Role }))
	}
	return []located{in}
}
