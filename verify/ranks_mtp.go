package verify

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// MTPRanks is Ranks whose multi-token-prediction (MTP) layers can be run too. Its Layer method gives their
// blocks, under the numbers that follow the other layers'.
type MTPRanks interface {
	Ranks
	// MTP returns what surrounds the blocks of the MTP layer with this global number.
	MTP(layer int) (MTP, error)
}

// MTP is what an MTP layer has besides its blocks.
type MTP struct {
	// Embedding is as in Outer, but from the pipeline stage that holds the layer.
	Embedding []Weight
	// Ranks has each tensor rank's norms, and its rows of the projection. The ranks' outputs are gathered.
	Ranks []Share
}

// mtpByBlock is byBlock for MTPRanks.
type mtpByBlock struct {
	byBlock
	mtp MTPRanks
}

func (r mtpByBlock) MTP(layer int) (rankview.MTP, error) {
	m, err := r.mtp.MTP(layer)
	return rankview.MTP{Embedding: Join(0, m.Embedding...).window, Ranks: lists.Map(m.Ranks, func(_ int, s Share) rankview.Share { return s.view() })}, err
}
