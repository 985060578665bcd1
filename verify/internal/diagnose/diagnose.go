// Package diagnose explains a block that failed, by reading its weights again on both sides. It has no say
// in the verdict.
package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// A Finding's Cause begins with one of these, or with one of package outcome's, where one fits.
const (
	causeSwapped    = "gate and up swapped"
	causeMixed      = "gate and up rows mixed"
	causePermuted   = "experts permuted"
	causeTransposed = "transposed"
	causeQKV        = "QKV order"
	causeSections   = "sections mixed"
	causeRounded    = "rounded router bias"
)

// fingerprints has one for each part of a side's block.
type fingerprints map[model.Role]fingerprint

// Locate adds to a finding the stage, the file and the likely cause, as far as the two sides' weights tell.
func Locate(f outcome.Finding, a, b Inputs) outcome.Finding {
	want, errA := gather(a)
	got, errB := gather(b)
	if err := cmp.Or(errA, errB); err != nil {
		if undecodable, ok := errors.AsType[*schemes.DecodeError](err); ok { // A device makes NaN of it.
			f = f.At(undecodable.Parts)
			f.Cause = fmt.Sprintf("a quantised weight cannot be decoded: %v", undecodable)
		}
		return f
	}
	stage, views, cause := blame(a, b, want, got)
	f = f.At(views)
	f.Stage, f.Cause = cmp.Or(f.Stage, stage), cmp.Or(f.Cause, cause)
	return f
}

func gather(s Inputs) (e fingerprints, err error) {
	e = fingerprints{}
	for _, part := range s.Parts {
		if e[part.Role], err = fingerprintOf(part.Weight); err != nil {
			return nil, err
		}
	}
	return e, nil
}

func blame(a, b Inputs, want, got fingerprints) (stage string, views []tensor.View, cause string) {
	for i, s := range []Inputs{a, b} {
		e := []fingerprints{want, got}[i]
		for _, part := range s.Parts {
			if f := e[part.Role]; !outcome.Measure(f.squares).Finite() {
				return part.Stage, locate(part.Weight, f, f), fmt.Sprintf("the %s holds NaN or infinity", nameOf(part.Role))
			}
		}
		for _, replica := range s.Replicas {
			if f, err := fingerprintOf(replica.Weight); err == nil && !slices.Equal(f.rows, e[replica.Role].rows) {
				return replica.Stage, rankview.Views(replica.Weight), fmt.Sprintf("%s: the tensor ranks' copies of the %s differ", outcome.CauseReplicas, replica.Role)
			}
		}
	}
	if a.Settings != b.Settings {
		return b.SettingsStage, nil, outcome.CauseConfig
	}
	for _, part := range a.Parts {
		if _, ok := got[part.Role]; !ok {
			return part.Stage, nil, fmt.Sprintf("no rank computes with the %s", nameOf(part.Role))
		}
	}
	culprit, found := firstDifferent(b.Parts, want, got)
	if !found {
		return b.OtherStage, nil, ""
	}
	cause = explain(culprit.Role, want, got)
	if slices.ContainsFunc(b.Fused, func(roles []model.Role) bool { return movedAmong(roles, culprit.Role, want, got) }) {
		cause = fmt.Sprintf("%s: the right rows, but the %s has some of another section, as when a fused tensor is cut evenly over ranks", causeSections, culprit.Role)
	}
	return culprit.Stage, locate(culprit.Weight, want[culprit.Role], got[culprit.Role]), cause
}

// firstDifferent returns the first part that differs about as much as any, since after a cast all differ a little.
func firstDifferent(parts []Part, want, got fingerprints) (Part, bool) {
	gaps := lists.Map(parts, func(_ int, p Part) float64 { return apart(want[p.Role].rows, got[p.Role].rows) })
	for i, gap := range gaps {
		if gap > 0 && gap >= slices.Max(gaps)/4 {
			return parts[i], true
		}
	}
	return Part{}, false
}

// locate returns the stored tensors of w that hold the first row and column in which the fingerprints differ.
func locate(w rankview.Weight, want, got fingerprint) []tensor.View {
	if len(want.rows) == len(got.rows) && len(want.cols) == len(got.cols) {
		for axis, indices := range [][]int{differing(want.rows, got.rows), differing(want.cols, got.cols)} {
			if len(indices) > 0 && axis < len(w.Shape()) {
				w = w.Narrow(axis, indices[0], 1)
			}
		}
	}
	return rankview.Views(w)
}

// explain says how a part differs.
func explain(role model.Role, want, got fingerprints) string {
	w, g, name := want[role], got[role], nameOf(role)
	if len(w.rows) != len(g.rows) || len(w.cols) != len(g.cols) {
		return fmt.Sprintf("the ranks' shares of the %s add up to %d by %d, want %d by %d", name, len(g.rows), len(g.cols), len(w.rows), len(w.cols))
	}
	if cause := explainFused(role, want, got); cause != "" {
		return cause
	}
	rows, cols := differing(w.rows, g.rows), differing(w.cols, g.cols)
	const rounding = 1e-9 // of sums in float64
	switch {
	case apart(w.rows, g.cols) < rounding && len(g.cols) > 1:
		return fmt.Sprintf("%s: the %s has its rows for columns", causeTransposed, name)
	case reordered(w.rows, g.rows):
		return fmt.Sprintf("rows of the %s are out of order: %s", name, lists.Abridged(rows))
	case role == model.MTPProjection && slices.Equal(w.cols, slices.Concat(g.cols[len(g.cols)/2:], g.cols[:len(g.cols)/2])):
		return "halves swapped: the " + name + " has the hidden state's columns before the embedding's"
	case reordered(w.cols, g.cols):
		return fmt.Sprintf("columns of the %s are out of order: %s", name, lists.Abridged(cols))
	case math.Abs(w.squares-g.squares) < rounding*w.squares && len(rows) > 2 && len(cols) > 2:
		return fmt.Sprintf("%s: the %s has the right values in another order, as if reshaped instead", causeTransposed, name)
	case role == model.SelectionBias || role == model.RouterBias:
		if dtype := roundedTo(w.rows, g.rows); dtype != 0 {
			return fmt.Sprintf("%s: the %s went through %v", causeRounded, name, dtype)
		}
	}
	return fmt.Sprintf("the %s differs in %d of %d rows: %s", name, len(rows), len(w.rows), lists.Abridged(rows))
}

// nameOf makes a noun of a role.
func nameOf(role model.Role) string {
	if role == model.Gate || role == model.Up || role == model.Down {
		return string(role) + " projection"
	}
	return string(role)
}

// movedAmong reports whether some roles have the right rows between them, although one of them has not.
func movedAmong(roles []model.Role, role model.Role, want, got fingerprints) bool {
	var w, g []float64
	for _, r := range roles {
		w, g = append(w, want[r].rows...), append(g, got[r].rows...)
	}
	return slices.Contains(roles, role) && reordered(w, g) && !reordered(want[role].rows, got[role].rows)
}

// explainFused recognises rows that have moved between matrices that frameworks store as one.
func explainFused(role model.Role, want, got fingerprints) string {
	moved := func(roles ...model.Role) bool { return movedAmong(roles, role, want, got) }
	switch {
	case moved(model.Gate, model.Up) && slices.Equal(want[model.Gate].rows, got[model.Up].rows):
		return causeSwapped
	case moved(model.Gate, model.Up), moved(model.GateBias, model.UpBias):
		return causeMixed + ": they were split over ranks, or interleaved, in the wrong way"
	case moved(model.Query, model.Key, model.Value), moved(model.QueryBias, model.KeyBias, model.ValueBias):
		return causeQKV + ": the right rows, but some in another of query, key and value"
	}
	return ""
}

// roundedTo returns the type through which want became got, or 0.
func roundedTo(want, got []float64) tensor.DType {
	values := lists.Map(want, func(_ int, v float64) float32 { return float32(v) })
	exact := kernels.FloatBlock(values, tensor.Shape{len(values)})
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		rounded := tensor.NewBlock(dtype, exact.Shape)
		if kernels.Copy(rounded, exact) == nil && slices.EqualFunc(kernels.Floats(rounded), got, func(r float32, g float64) bool { return float64(r) == g }) {
			return dtype
		}
	}
	return 0
}
