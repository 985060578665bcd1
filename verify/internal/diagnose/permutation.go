package diagnose

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// Permutation returns, for each failed expert of B that is another of A, that other's number.
// Experts are recognised by the first row of their up projection.
func Permutation(a, b rankview.Block, failed []int) map[int]int {
	mark := func(view rankview.Block, expert int) (float64, bool) {
		shares := view.Expert(expert)
		if len(shares) == 0 {
			return 0, false
		}
		s, err := fingerprintOf(shares[0][model.Up].Narrow(0, 0, 1))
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

// DescribePermutation writes runs of neighbours as ranges, since whole ranks tend to move.
func DescribePermutation(moved map[int]int) string {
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
