package forward

import (
	"cmp"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// force deals the choices of the first tokens round the first experts.
func (r *moeRun) force(tokens, experts int) {
	for i := range tokens * r.Router.TopK {
		r.choice[i] = i % experts
	}
}

// follow gives a token the choice that another run made, unless this router's scores rule that out
// by more than the margin. It counts the outcome, and reports whether it followed.
func (r *moeRun) follow(token int, other []int, margin float64, counts *outcome.Routing) bool {
	own := r.chosen(token)
	counts.Tokens++
	if !sameSet(own, other) {
		if r.Router.Hashed || !r.couldChoose(r.scores.Row(token-r.unrouted), other, float32(margin)) {
			counts.Rerouted++
			return false
		}
		counts.NearTies++
	}
	copy(own, other)
	return true
}

func sameSet(a, b []int) bool {
	return slices.Equal(a, b) || slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// couldChoose reports whether the router would make this choice if gaps within the margin were ties.
func (r *moeRun) couldChoose(scores []float32, choice []int, margin float32) bool {
	chosen := make([]bool, len(scores))
	least := float32(math.Inf(1))
	for _, e := range choice {
		if e < 0 || e >= len(scores) || chosen[e] {
			return false
		}
		chosen[e], least = true, min(least, scores[e])
	}
	open, ok := r.openGroups(scores, choice, margin)
	for e, score := range scores {
		if ok && !chosen[e] && open[e*len(open)/len(scores)] && !(score <= least+margin) {
			return false
		}
	}
	return ok
}

// openGroups returns the groups that the choice was surely free to draw on: those that it did, and
// those that no near-tie could have shut. It fails if the choice drew on one that was surely shut.
func (r *moeRun) openGroups(scores []float32, choice []int, margin float32) (open []bool, ok bool) {
	groups, top := r.Router.Groups, r.Router.TopGroups
	if groups == 0 {
		return []bool{true}, true
	}
	size := len(scores) / groups
	groupScores := r.groupScores(scores)
	ranked := slices.Sorted(slices.Values(groupScores))
	lastIn, firstOut := ranked[groups-top], ranked[groups-top-1]
	open = make([]bool, groups)
	for g, score := range groupScores {
		open[g] = score > firstOut+margin
	}
	for _, e := range choice {
		if groupScores[e/size] < lastIn-margin {
			return nil, false
		}
		open[e/size] = true
	}
	return open, true
}

func (r *moeRun) groupScores(scores []float32) (groupScores []float32) {
	for members := range slices.Chunk(scores, len(scores)/r.Router.Groups) {
		ranked := slices.Sorted(slices.Values(members))
		score := ranked[len(ranked)-1]
		if !r.Router.GroupsByBest {
			score += ranked[len(ranked)-2]
		}
		groupScores = append(groupScores, score)
	}
	return groupScores
}

// chooseByBest chooses again on the host, since devices score a group by its best two experts.
func (r *moeRun) chooseByBest() {
	for t := range r.scores.Rows() {
		scores := r.scores.Row(t)
		open, size := bestFirst(r.groupScores(scores))[:r.Router.TopGroups], len(scores)/r.Router.Groups
		copy(r.chosen(r.unrouted+t), slices.DeleteFunc(bestFirst(scores), func(e int) bool { return !slices.Contains(open, e/size) }))
	}
}

// bestFirst returns the indices of the scores from the highest down, and of equals the lower first.
func bestFirst(scores []float32) []int {
	order := lists.Map(scores, func(i int, _ float32) int { return i })
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(scores[b], scores[a]) })
	return order
}

// routerSum is finite if the router's logits and scores all are, for the first tokens.
func (r *moeRun) routerSum(tokens int) float64 {
	tokens -= r.unrouted
	sum := r.distance(r.logits.RowRange(0, tokens), r.logits).Norm
	for _, score := range r.scores.Values[:tokens*r.scores.Cols] {
		sum += math.Abs(float64(score))
	}
	return sum
}

// scoreGap returns the greatest difference between two routers' biased scores, over all of want's tokens.
func scoreGap(want, got table) outcome.Measure {
	var gap float64
	for i, score := range want.Values {
		gap = max(gap, math.Abs(float64(score-got.Values[i])))
	}
	return outcome.Measure(gap)
}
