package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
)

// warnOfDuplicates warns of experts that are byte-identical, as when one rank's were saved for all.
func (m *moePair) warnOfDuplicates() {
	for side, r := range m.runs {
		hashes := make([]uint64, r.Experts)
		for _, experts := range m.queued {
			for i := 0; experts.side == side && i < experts.count; i++ {
				hashes[experts.first+i] += experts.up.hashes[i]
			}
		}
		firstWith := map[uint64]int{}
		var duplicates []string
		for e, hash := range hashes {
			if first, seen := firstWith[hash]; !seen {
				firstWith[hash] = e
			} else if m.identical(expertInputs(r.view, first), expertInputs(r.view, e)) {
				duplicates = append(duplicates, fmt.Sprintf("%d=%d", e, first))
			}
		}
		if len(duplicates) > 0 {
			m.Log.Warnf("%s: layer %d has byte-identical experts: %s", r.Name, m.layer.Layer, lists.Abridged(duplicates))
		}
	}
}

func (m *moePair) identical(a, b located) bool {
	return len(a.Parts) > 0 && slices.EqualFunc(a.Parts, b.Parts, func(x, y diagnose.Part) bool {
		if !x.Weight.Shape().Equal(y.Weight.Shape()) || x.Weight.Err() != nil || m.loader.Err() != nil {
			return false
		}
		difference, err := shard.Compare(x.Weight, y.Weight, tensor.Whole(x.Weight.Shape()))
		return err == nil && difference.Count == 0
	})
}
