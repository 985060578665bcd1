package verify

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// Merge joins the reports of different shares of one comparison. If some are missing, the verdict says so.
func Merge(reports ...*Report) (*Report, error) {
	if len(reports) == 0 || slices.ContainsFunc(reports, func(r *Report) bool { return len(r.Shares) == 0 }) {
		return nil, errors.New("only the reports of shares can be merged")
	}
	reports = slices.SortedFunc(slices.Values(reports), func(a, b *Report) int { return cmp.Compare(a.Shares[0].Index, b.Shares[0].Index) })
	all := &Report{A: reports[0].A, B: reports[0].B, Findings: []Finding{}}
	for _, r := range reports {
		all.add(r)
	}
	for i, s := range all.Shares[1:] {
		if before := all.Shares[i]; s.Count != before.Count || s.Index == before.Index {
			return nil, fmt.Errorf("the shares %v and %v do not belong together", before.Part, s.Part)
		}
	}
	order := func(f Finding) int {
		if f.Block == outcome.Config {
			return math.MaxInt
		}
		return map[Check]int{CheckTensors: -2, CheckOptimizer: -1, checkModules: 1}[f.Check]
	}
	slices.SortStableFunc(all.Findings, func(a, b Finding) int { return cmp.Compare(order(a), order(b)) })
	all.summarise(all.B != "")
	all.Passed = !slices.ContainsFunc(reports, func(r *Report) bool { return !r.Passed })
	all.Verdict = all.verdict()
	return all, nil
}

func (r *Report) add(share *Report) {
	for _, result := range share.Checks {
		if own := r.result(result.Check); own == nil {
			r.Checks = append(r.Checks, result)
		} else if own.Status != Failed && result.Status != Passed {
			own.Status = result.Status
		}
	}
	// Every share finds the settings that differ, and a whole pass would end at A's first NaN.
	earlier := r.Findings
	for _, f := range share.Findings {
		repeats := func(e Finding) bool { return e == f || e.NotFinite && f.NotFinite }
		if f.Block != outcome.Config && !f.NotFinite || !slices.ContainsFunc(earlier, repeats) {
			r.Findings = append(r.Findings, f)
		}
	}
	r.Shares, r.Modules = append(r.Shares, share.Shares...), append(r.Modules, share.Modules...)
	r.NotShown, r.Warnings = lists.Union(r.NotShown, share.NotShown), lists.Union(r.Warnings, share.Warnings)
	r.Edited, r.PaddingDiffers = lists.Union(r.Edited, share.Edited), r.PaddingDiffers || share.PaddingDiffers
	r.Tensors = sum(r.Tensors, share.Tensors, func(a, b TensorTotals) TensorTotals {
		return TensorTotals{a.Compared + b.Compared, a.Replicas + b.Replicas, a.Bytes + b.Bytes, a.Different + b.Different}
	})
	r.Optimizer = sum(r.Optimizer, share.Optimizer, func(a, b OptimizerTotals) OptimizerTotals {
		return OptimizerTotals{a.Compared + b.Compared, a.Replicas + b.Replicas, a.Masters + b.Masters, a.Counters + b.Counters, a.Different + b.Different}
	})
	r.Rounding, r.Forward = sum(r.Rounding, share.Rounding, addRounding), sum(r.Forward, share.Forward, addForward)
}

// sum adds two totals, either of which may be nil, without changing them.
func sum[T any](a, b *T, add func(a, b T) T) *T {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	return new(add(*a, *b))
}

func addRounding(a, b Rounding) Rounding {
	var total outcome.Distance
	for _, r := range []Rounding{a, b} {
		total.Add(outcome.Distance{Gap: math.Pow(float64(r.Error*r.Norm), 2), Norm: math.Pow(float64(r.Norm), 2)})
	}
	if b.WorstError > a.WorstError {
		a.Worst, a.WorstError = b.Worst, b.WorstError
	}
	a.Tensors, a.Error, a.Norm = a.Tensors+b.Tensors, Measure(total.Relative()), Measure(math.Sqrt(total.Norm))
	return a
}

func addForward(a, b Forward) Forward {
	const and = " and "
	a.Device, a.Tokens = strings.Join(lists.Union(strings.Split(a.Device, and), strings.Split(b.Device, and)), and), min(a.Tokens, b.Tokens)
	a.Outer, a.Padding = slices.Concat(a.Outer, b.Outer), slices.Concat(a.Padding, b.Padding)
	a.Layers = append(slices.Clip(a.Layers), b.Layers...)
	a.MoEBlocks, a.Experts = a.MoEBlocks+b.MoEBlocks, a.Experts+b.Experts
	(*outcome.Routing)(&a.Routing).Add(outcome.Routing(b.Routing))
	a.Unexercised = slices.Compact(slices.Sorted(slices.Values(slices.Concat(a.Unexercised, b.Unexercised))))
	return a
}
