package megatron

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/tensor"
)

// unknownFields gives the Spec field that holds a placeholder for each key of Model.Unknown.
var unknownFields = map[string]string{
	keyTheta: "Rope.Theta", keyScaling: "Rope.Scaling", keyPositions: "MaxPositions", keyEps: "NormEps",
	keyChunk: "Chunk", keyTemperature: "Temperature",
}

// readBack reads the args that the plan would write, with no side file. It fails if a setting comes
// back different that no warning names.
func (p *plan) readBack(a *args.Args) error {
	// The reader looks at a few shapes. One layer with one expert has them.
	s := p.site().On(grid.Grid{TP: 1, EP: max(p.arch.MoE.Experts, 1), ETP: 1}, grid.Rank{}, grid.Chunk{Layers: 1})
	shapes := map[string]tensor.Shape{}
	for _, placement := range blocks.Place(s) {
		shapes[placement.Name] = placement.Expr.Shape()
	}
	r := p.layout.newReading(a, func(suffix string) tensor.Shape { return disk.FindBySuffix(shapes, suffix) })
	if err := r.readArgs(nil, nil); err != nil {
		return err
	}
	r.listUnknown()
	r.settleVocabulary(p.vocabRows, layouts.Hints{Note: p.note()})
	if err := r.spec.Normalise(); err != nil {
		return err
	}

	_, excused := p.arch.Gaps()
	for _, key := range p.model.Unknown {
		excused = append(excused, unknownFields[key])
	}
	if p.arch.MaxPositions == 0 {
		excused = append(excused, unknownFields[keyPositions])
	}
	for _, difference := range blocks.Respelled(p.arch.Spec).Differences(r.spec) {
		path, _, _ := strings.Cut(difference, " ")
		if !slices.ContainsFunc(excused, func(field string) bool { return field != "" && strings.Contains("."+path+".", "."+field+".") }) {
			return fmt.Errorf("its args cannot say that %s", difference)
		}
	}
	return nil
}
