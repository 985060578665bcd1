package shard

import (
	"slices"
	"testing"
)

func TestMoversGoWhereTheFewestAre(t *testing.T) {
	counts := make(traffic, 3)
	counts.add(0, 2)
	counts.add(1, 1)
	file := func(item int32) int32 { return item / 10 }
	var order []int32
	for item := range quietestFirst(counts, []int32{0, 1, 10, 11, 20, 21}, file) {
		if order = append(order, item); item == 20 {
			if movers := counts[2].Load(); movers != 1 {
				t.Errorf("the file in hand has %d movers, want 1", movers)
			}
			counts.add(2, 5) // Others arrive.
		}
	}
	if want := []int32{20, 10, 11, 0, 1, 21}; !slices.Equal(order, want) {
		t.Errorf("order %v, want %v", order, want)
	}
	for range quietestFirst(counts, []int32{10, 11}, file) {
		break
	}
	if movers := counts[1].Load(); movers != 1 {
		t.Errorf("a loop that was left early leaves %d movers, want 1", movers)
	}
}
