package verify

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// A Finding's Cause begins with one of these where one fits.
const (
	causeSwapped    = "gate and up swapped"
	causeMixed      = "gate and up rows mixed"
	causePermuted   = "experts permuted"
	causeTransposed = "transposed"
	causeQKV        = "QKV order"
	causeRounded    = "rounded router bias"
	causeReplicas   = "replicas disagree"
	causeConfig     = "config differs"
)

// maxDiagnoses bounds the failures whose weights are read again. A fault that is in every layer is
// the same in every layer.
const maxDiagnoses = 32

// evidence is the sketches of one side's parts.
type evidence map[model.Role]sketch

// diagnose adds to a finding the stage, the file and the likely cause, as far as they can be told
// from the weights of the failed block. It has no say in the verdict.
func (p *pass) diagnose(f Finding, suspects []suspect) Finding {
	a, b := suspects[0], suspects[len(suspects)-1]
	if p.diagnoses++; p.diagnoses > maxDiagnoses || p.loader.err() != nil {
		return f
	}
	want, err := gather(a)
	if err != nil {
		return f
	}
	got, err := gather(b)
	if err != nil {
		return f
	}
	stage, views, cause := blame(a, b, want, got)
	f = f.at(views)
	f.Stage, f.Cause = cmp.Or(f.Stage, stage), cmp.Or(f.Cause, cause)
	return f
}

func gather(s suspect) (e evidence, err error) {
	e = evidence{}
	for _, part := range s.parts {
		if e[part.role], err = sketchOf(part.weight); err != nil {
			return nil, err
		}
	}
	return e, nil
}

func blame(a, b suspect, want, got evidence) (stage string, views []tensor.View, cause string) {
	for i, s := range []suspect{a, b} {
		e := []evidence{want, got}[i]
		for _, part := range s.parts {
			if sk := e[part.role]; !Measure(sk.squares).finite() {
				return part.stage, locate(part.weight, sk, sk), fmt.Sprintf("the %s holds NaN or infinity", nameOf(part.role))
			}
		}
		for _, replica := range s.replicas {
			if sk, err := sketchOf(replica.weight); err == nil && !slices.Equal(sk.rows, e[replica.role].rows) {
				return replica.stage, replica.weight.views(), fmt.Sprintf("%s: the tensor ranks' copies of the %s differ", causeReplicas, replica.role)
			}
		}
	}
	if a.settings != b.settings {
		return b.settingsStage, nil, causeConfig
	}
	for _, part := range a.parts {
		if _, ok := got[part.role]; !ok {
			return part.stage, nil, fmt.Sprintf("no rank computes with the %s", nameOf(part.role))
		}
	}
	culprit, found := firstDifferent(b.parts, want, got)
	if !found {
		return b.otherStage, nil, ""
	}
	return culprit.stage, locate(culprit.weight, want[culprit.role], got[culprit.role]), explain(culprit.role, want, got)
}

// firstDifferent returns the first part that differs about as much as any, since after a cast all differ a little.
func firstDifferent(parts []part, want, got evidence) (part, bool) {
	gaps := each(parts, func(_ int, p part) float64 { return apart(want[p.role].rows, got[p.role].rows) })
	for i, gap := range gaps {
		if gap > 0 && gap >= slices.Max(gaps)/4 {
			return parts[i], true
		}
	}
	return part{}, false
}

// locate returns the stored tensors of w that hold the first row and column in which the sketches differ.
func locate(w Weight, want, got sketch) []tensor.View {
	if len(want.rows) == len(got.rows) && len(want.cols) == len(got.cols) {
		for axis, indices := range [][]int{differing(want.rows, got.rows), differing(want.cols, got.cols)} {
			if len(indices) > 0 && axis < len(w.shape) {
				w = w.Narrow(axis, indices[0], 1)
			}
		}
	}
	return w.views()
}

// explain says how a part differs.
func explain(role model.Role, want, got evidence) string {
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
		return fmt.Sprintf("rows of the %s are out of order: %s", name, abridged(rows))
	case reordered(w.cols, g.cols):
		return fmt.Sprintf("columns of the %s are out of order: %s", name, abridged(cols))
	case math.Abs(w.squares-g.squares) < rounding*w.squares && len(rows) > 2 && len(cols) > 2:
		return fmt.Sprintf("%s: the %s has the right values in another order, as if reshaped instead", causeTransposed, name)
	case role == model.SelectionBias || role == model.RouterBias:
		if dtype := roundedTo(w.rows, g.rows); dtype != 0 {
			return fmt.Sprintf("%s: the %s went through %v", causeRounded, name, dtype)
		}
	}
	return fmt.Sprintf("the %s differs in %d of %d rows: %s", name, len(rows), len(w.rows), abridged(rows))
}

// nameOf makes a noun of a role.
func nameOf(role model.Role) string {
	if role == model.Gate || role == model.Up || role == model.Down {
		return string(role) + " projection"
	}
	return string(role)
}

// explainFused recognises rows that have moved between matrices that frameworks store as one.
func explainFused(role model.Role, want, got evidence) string {
	moved := func(roles ...model.Role) bool {
		var w, g []float64
		for _, r := range roles {
			w, g = append(w, want[r].rows...), append(g, got[r].rows...)
		}
		return slices.Contains(roles, role) && reordered(w, g) && !reordered(want[role].rows, got[role].rows)
	}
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
	values := each(want, func(_ int, v float64) float32 { return float32(v) })
	exact := kernels.FloatBlock(values, tensor.Shape{len(values)})
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		rounded := tensor.NewBlock(dtype, exact.Shape)
		if kernels.Copy(rounded, exact) == nil && slices.EqualFunc(kernels.Floats(rounded), got, func(r float32, g float64) bool { return float64(r) == g }) {
			return dtype
		}
	}
	return 0
}

// permutation returns, for each failed expert of B that is another of A, that other's number.
// Experts are recognised by the first row of their up projection.
func (p *pass) permutation(a, b MoE, failed []int) map[int]int {
	if len(failed) < 2 || p.diagnoses >= maxDiagnoses {
		return nil
	}
	mark := func(view MoE, expert int) (float64, bool) {
		shares := sharesOf(view, expert)
		if len(shares) == 0 {
			return 0, false
		}
		s, err := sketchOf(shares[0].Up.Narrow(0, 0, 1))
		return s.squares, err == nil && s.squares > 0
	}
	inA, moved := map[float64]int{}, map[int]int{}
	for _, e := range failed {
		if m, ok := mark(a, e); ok {
			inA[m] = e
		}
	}
	for _, e := range failed {
		m, ok := mark(b, e)
		if source, found := inA[m]; ok && found && source != e {
			moved[e] = source
		}
	}
	return moved
}

// describePermutation writes runs of neighbours as ranges, since whole ranks tend to move.
func describePermutation(moved map[int]int) string {
	text := causePermuted + " (B's <- A's):"
	for experts := slices.Sorted(maps.Keys(moved)); len(experts) > 0; {
		first, n := experts[0], 1
		for n < len(experts) && experts[n] == first+n && moved[first+n] == moved[first]+n {
			n++
		}
		if experts = experts[n:]; n == 1 {
			text += fmt.Sprintf(" %d<-%d", first, moved[first])
		} else {
			text += fmt.Sprintf(" %d..%d<-%d..%d", first, first+n-1, moved[first], moved[first]+n-1)
		}
	}
	return text
}
