package verify

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// warnOfTwins warns of experts that are byte-identical, as when one rank's were saved for all.
func (m *moePair) warnOfTwins() {
	for _, r := range m.runs {
		prints := make([]uint64, r.Experts)
		for _, rank := range r.ranks {
			for i := range rank.Experts {
				prints[rank.First+i] += rank.up.prints[i]
			}
		}
		firstWith := map[uint64]int{}
		var twins []string
		for e, hash := range prints {
			if first, seen := firstWith[hash]; !seen {
				firstWith[hash] = e
			} else if m.identical(expertSuspect(r.moeBlock, first), expertSuspect(r.moeBlock, e)) {
				twins = append(twins, fmt.Sprintf("%d=%d", e, first))
			}
		}
		if len(twins) > 0 {
			m.report.warnf("%s: layer %d has byte-identical experts: %s", r.Name, m.result.Layer, abridged(twins))
		}
	}
}

func (m *moePair) identical(a, b suspect) bool {
	return len(a.parts) > 0 && slices.EqualFunc(a.parts, b.parts, func(x, y part) bool {
		if !x.weight.shape.Equal(y.weight.shape) || x.weight.window == nil || m.loader.err() != nil {
			return false
		}
		difference, err := shard.Compare(x.weight, y.weight, tensor.Whole(x.weight.shape))
		return err == nil && difference.Count == 0
	})
}
