package diagnose

import (
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// The stages of a block.
const (
	StageNorm       = "norm"
	StageAttention  = "attention"
	StageRouter     = "router"
	StageFirstGEMM  = "first GEMM"
	StageActivation = "activation"
	StageSecondGEMM = "second GEMM"
	StageCombine    = "combine"
)

// Inputs is the weights and settings that one side's block computes with. The ranks' shares are joined,
// so that two sides on different grids can be compared.
type Inputs struct {
	Parts []Part
	// Replicas are other ranks' copies of Parts.
	Replicas []Part
	// Fused lists sets of Parts that frameworks store as one tensor.
	Fused [][]model.Role
	// Settings is comparable. SettingsStage is blamed if they differ, and OtherStage if nothing does.
	Settings                  any
	SettingsStage, OtherStage string
}

// Part is one whole weight, and the stage that uses it.
type Part struct {
	Role   model.Role
	Stage  string
	Weight rankview.Weight
}

// Add adds a weight, unless it is absent.
func (in *Inputs) Add(stage string, role model.Role, w rankview.Weight) {
	if !w.Absent() {
		in.Parts = append(in.Parts, Part{role, stage, w})
	}
}

// AddShares adds a parameter of the given shape from what each rank holds: copies of the whole, or slices
// along the axis on which they are shorter. Where ranks outnumber key heads, neighbours hold the same slice.
func (in *Inputs) AddShares(stage string, role model.Role, whole tensor.Shape, shares []rankview.Weight) {
	if shares = slices.DeleteFunc(shares, rankview.Weight.Absent); len(shares) == 0 {
		return
	}
	for axis, size := range whole {
		if length := shares[0].Len(axis); length != size {
			var distinct []rankview.Weight
			for run := range slices.Chunk(shares, max(1, length*len(shares)/size)) {
				distinct = append(distinct, run[0])
			}
			in.Add(stage, role, rankview.Join(axis, distinct...))
			return
		}
	}
	in.Add(stage, role, shares[0])
	for _, replica := range shares[1:] {
		in.Replicas = append(in.Replicas, Part{role, stage, replica})
	}
}

// AddOnce adds a bias that only one rank should add. A second copy then shows in the shape.
func (in *Inputs) AddOnce(stage string, role model.Role, copies []rankview.Weight) {
	in.Add(stage, role, rankview.Join(0, slices.DeleteFunc(copies, rankview.Weight.Absent)...))
}
