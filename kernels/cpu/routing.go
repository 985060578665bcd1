package cpu

import (
	"cmp"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
)

// Route implements kernels.Device.
func (d *Device) Route(dst kernels.Routing, logits kernels.Matrix, r kernels.Router) {
	d.parallel(logits.Rows, logits.Rows*logits.Cols*nanosPerExp, func(t int) {
		unbiased, scores, experts := slices.Clone(row(logits, t)), row(dst.Scores, t), row(dst.Experts, t)
		if !r.ChooseFirst {
			score(unbiased, r)
		}
		copy(scores, unbiased)
		addScaled(scores, row(r.SelectionBias, 0), 1)
		if !r.Given {
			for k, e := range best(eligible(scores, r), scores, len(experts)) {
				experts[k] = float32(e)
			}
		}
		weigh(row(dst.Weights, t), experts, unbiased, r)
	})
}

// score turns logits into scores, in place.
func score(logits []float32, r kernels.Router) {
	exact := make([]float64, len(logits))
	for i, logit := range logits {
		switch x := float64(logit); {
		case r.Sigmoid:
			exact[i] = sigmoid(x)
		case r.SqrtSoftplus:
			exact[i] = math.Sqrt(max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))))
		default:
			exact[i] = x
		}
	}
	if !r.Sigmoid && !r.SqrtSoftplus {
		softmax(exact)
	}
	round(logits, exact)
}

// eligible lists the experts that a token may choose from.
func eligible(scores []float32, r kernels.Router) []int {
	if r.Groups <= 1 {
		return sequence(0, len(scores))
	}
	size, groupScores := len(scores)/r.Groups, make([]float32, r.Groups)
	for g := range groupScores {
		for _, e := range best(sequence(g*size, size), scores, 2) {
			groupScores[g] += scores[e]
		}
	}
	var experts []int
	for _, g := range best(sequence(0, r.Groups), groupScores, r.TopGroups) {
		experts = append(experts, sequence(g*size, size)...)
	}
	return experts
}

func sequence(first, n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = first + i
	}
	return numbers
}

// best overwrites candidates and returns up to k with the highest scores: NaN first, and of equals the lower.
func best(candidates []int, scores []float32, k int) []int {
	order := func(a, b int) int { return cmp.Or(cmp.Compare(-scores[a], -scores[b]), a-b) }
	top := candidates[:min(k, len(candidates))]
	slices.SortFunc(top, order)
	for _, e := range candidates[len(top):] {
		if len(top) > 0 && order(e, top[len(top)-1]) < 0 {
			i, _ := slices.BinarySearchFunc(top, e, order)
			copy(top[i+1:], top[i:])
			top[i] = e
		}
	}
	return top
}

// weigh sets the weights of one token's experts from their scores, or with ChooseFirst their logits.
func weigh(weights, experts, unbiased []float32, r kernels.Router) {
	for k, e := range experts {
		weights[k] = unbiased[expertNumber(e, len(unbiased))]
	}
	if r.ChooseFirst {
		score(weights, r)
	}
	total := 1.0
	if r.Renormalise {
		total = 1e-20
		for _, w := range weights {
			total += float64(w)
		}
	}
	for k, w := range weights {
		weights[k] = float32(float64(w) / total * float64(r.Scale))
	}
}

// index reads v as a number below n, and reports whether it is one.
func index(v float32, n int) (int, bool) {
	if exact := float64(v); exact >= 0 && exact < float64(n) && exact == math.Trunc(exact) {
		return int(v), true
	}
	return 0, false
}

func expertNumber(v float32, experts int) int {
	e, _ := index(v, experts)
	return e
}

// Sort implements kernels.Device.
func (d *Device) Sort(dst kernels.Dispatch, experts kernels.Matrix) {
	count := dst.Offsets.Cols - 1
	next := make([]int, count+1)
	for t := range experts.Rows {
		for _, e := range row(experts, t) {
			next[expertNumber(e, count)+1]++
		}
	}
	offsets, total := row(dst.Offsets, 0), 0
	for e := range next {
		total += next[e]
		next[e], offsets[e] = total, float32(total)
	}
	for t := range experts.Rows {
		rows := row(dst.Rows, t)
		for k, v := range row(experts, t) {
			e := expertNumber(v, count)
			rows[k] = float32(next[e])
			next[e]++
		}
	}
}

// Gather implements kernels.Device.
func (d *Device) Gather(dst, x, rows, scale kernels.Matrix) {
	d.eachPair(x, dst, rows, scale, func(token, sorted []float32, factor float32) {
		for j, v := range token {
			sorted[j] = v * factor
		}
	})
}

// Scatter implements kernels.Device.
func (d *Device) Scatter(dst, y, rows, scale kernels.Matrix) {
	d.eachPair(dst, y, rows, scale, addScaled)
}

// eachPair visits each token's row with each of its sorted rows, leaving out those that do not exist.
func (d *Device) eachPair(tokens, sorted, rows, scale kernels.Matrix, visit func(token, sorted []float32, factor float32)) {
	d.parallel(rows.Rows, rows.Rows*rows.Cols*tokens.Cols, func(t int) {
		for k, v := range row(rows, t) {
			factor := float32(1)
			if !scale.Absent() {
				factor = row(scale, t)[k]
			}
			if i, ok := index(v, sorted.Rows); ok {
				visit(row(tokens, t), row(sorted, i), factor)
			}
		}
	})
}
