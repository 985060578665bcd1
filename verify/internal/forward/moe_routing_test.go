package forward

import (
	"testing"

	"github.com/moeckpt/moeckpt/model"
)

func TestNearTiesBetweenGroups(t *testing.T) {
	r := &moeRun{moeBlock: &moeBlock{MoE: model.MoE{Router: model.Router{TopK: 2, Groups: 4, TopGroups: 2}}}}
	// The first group is surely in and the last surely out; the two between are 5e-6 apart.
	scores := []float32{0.9, 0.5, 0.6, 0.3, 0.450005, 0.45, 0.8, 0}
	for _, c := range []struct {
		choice []int
		margin float32
		want   bool
	}{
		{[]int{0, 1}, 0, true},
		{[]int{0, 2}, 1e-5, true},
		{[]int{0, 2}, 1e-6, false},
		{[]int{0, 6}, 1e-5, false},
		{[]int{0, 4}, 1e-5, false},
		{[]int{0, 0}, 1e-5, false},
		{[]int{0, 8}, 1e-5, false},
	} {
		if got := r.couldChoose(scores, c.choice, c.margin); got != c.want {
			t.Errorf("choice %v within %g: got %v", c.choice, c.margin, got)
		}
	}
}
