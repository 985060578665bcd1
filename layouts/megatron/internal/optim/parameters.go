package optim

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Model says how a run holds its weights.
type Model struct {
	Spec *model.Spec
	Grid grid.Grid
	// Weights are as Megatron stores them, with the padding rows.
	Weights shard.Values
	// Rank places each virtual stage of one of Grid.Ranks, in the order of registration.
	Rank func(stage int, rank grid.Rank) [][]shard.Placement
	// Global places the tensors of torch_dist.
	Global func() []shard.Placement

	untrained map[string]bool
}

// A parameter is a tensor that is trained.
type parameter struct {
	shard.Placement
	// routed says that it belongs to a routed expert.
	routed bool
	// ownBucket says that it shares its bucket with no other parameter.
	ownBucket bool
}

func (p parameter) elements() int { return p.Expr.Shape().Elements() }

// findUntrained must be called before parameters.
func (m *Model) findUntrained() {
	m.untrained = map[string]bool{}
	for p := range m.Spec.Params() {
		if !p.Role.Trained() {
			m.untrained[p.String()] = true
		}
	}
}

// parameters returns the trained tensors of one state dict, each with its DType.
func (m *Model) parameters(placed []shard.Placement) (trained []parameter, err error) {
	// The embedding has copies on later stages, whose gradients are added to its own apart from all others.
	copied := m.Grid.PP > 1 && (m.Spec.Tied || len(m.Spec.MTP) > 0)
	hasEmbedding := slices.ContainsFunc(placed, func(p shard.Placement) bool { return p.Name == disk.EmbeddingName })
	for _, placement := range placed {
		p := parameter{Placement: placement, routed: strings.Contains(placement.Name, ".experts.")}
		if !p.routed && slices.ContainsFunc(p.Expr.Names(), func(name string) bool { return m.untrained[name] }) {
			continue
		}
		p.ownBucket = copied && (p.Name == disk.EmbeddingName || p.Name == disk.HeadName && m.Spec.Tied && !hasEmbedding)
		if p.DType == 0 {
			if p.DType, err = m.Weights.DType(p.Expr); err != nil {
				return nil, fmt.Errorf("%s: %w", p.Name, err)
			}
		}
		trained = append(trained, p)
	}
	return trained, nil
}

// dtype returns the precision of the run.
func (m *Model) dtype() tensor.DType {
	return m.Weights[model.Param{Role: model.Embedding}.String()].DType()
}

// A share is what one rank trains.
type share struct {
	stage  int
	rank   grid.Rank
	chunks [][]parameter
}

func (m *Model) share(stage int, rank grid.Rank, placed [][]shard.Placement) (share, error) {
	s := share{stage: stage, rank: rank}
	for _, chunk := range placed {
		trained, err := m.parameters(chunk)
		if err != nil {
			return s, err
		}
		s.chunks = append(s.chunks, trained)
	}
	return s, nil
}

// ofLink returns the chunks as one link of a chain sees them.
func (s share) ofLink(link, links int) (chunks [][]parameter) {
	for _, chunk := range s.chunks {
		chunks = append(chunks, slices.DeleteFunc(slices.Clone(chunk), func(p parameter) bool { return links > 1 && p.routed != (link == 1) }))
	}
	return chunks
}

// savingRanks counts the ranks of a stage that hold different shards of a link. They are its first, and they save it.
func savingRanks(g grid.Grid, link int) int {
	if link == 0 {
		return g.TP
	}
	return g.ETP * g.EP
}

// eachSavingRank calls use for each link of each rank that saves it in torch_dist, with the prefix of its keys.
func (m *Model) eachSavingRank(links int, use func(s share, link int, prefix string) error) error {
	g, ranks := m.Grid, m.Grid.Ranks()
	for stage := range g.PP {
		for i, rank := range ranks[:max(savingRanks(g, 0), savingRanks(g, links-1))] {
			s, err := m.share(stage, rank, m.Rank(stage, rank))
			for link := 0; link < links && err == nil; link++ {
				if i >= savingRanks(g, link) {
					continue
				}
				// Despite its name, this index is the rank among those that hold different shards.
				prefix := fmt.Sprintf("optimizer.distributed.dp_group_idx_%d.", stage*savingRanks(g, link)+i)
				if links > 1 {
					prefix = fmt.Sprintf("chained_%d.%s", link, prefix)
				}
				err = use(s, link, prefix)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
