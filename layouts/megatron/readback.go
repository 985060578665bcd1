package megatron

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// unknownFields gives the Spec field that holds a placeholder for each key of Model.Unknown.
var unknownFields = map[string]string{
	keyTheta: "Rope.Theta", keyScaling: "Rope.Scaling", keyPositions: "MaxPositions", keyEps: "NormEps",
	keyChunk: "Chunk", keyTemperature: "Temperature",
}

// readBack reads the args that the plan would write, with no side file. It fails if a setting comes
// back different that no warning names.
func (p *plan) readBack() error {
	k := p.dialect.kind
	a := newArgs("its args", p.settings.args(p.inherited))
	s := p.site()
	s.chunk, s.experts = chunk{layers: 1}, share{0, max(p.arch.moe.Experts, 1)}
	shapes := map[string]tensor.Shape{}
	for _, placement := range place(s) {
		shapes[placement.Name] = placement.Expr.Shape()
	}
	r := &reading{kind: k, args: a}
	var err error
	if r.spec, err = r.recorded(func(suffix string) tensor.Shape { return findBySuffix(shapes, suffix) }, nil); err != nil {
		return err
	}
	r.listUnknown()
	r.settleVocabulary(p.vocabRows, layouts.Hints{Note: noteFor(p.arch.Spec)})
	if err := r.spec.Normalise(); err != nil {
		return err
	}

	var excused []string
	for _, key := range p.model.Unknown {
		excused = append(excused, unknownFields[key])
	}
	if p.arch.MaxPositions == 0 {
		excused = append(excused, unknownFields[keyPositions])
	}
	for _, gap := range p.arch.gaps(k) {
		if gap.applies {
			excused = append(excused, gap.field)
		}
	}
	for _, difference := range sameFunction(p.arch.Spec).Differences(r.spec) {
		path, _, _ := strings.Cut(difference, " ")
		if !slices.ContainsFunc(excused, func(field string) bool { return field != "" && strings.Contains("."+path+".", "."+field+".") }) {
			return fmt.Errorf("its args cannot say that %s", difference)
		}
	}
	return nil
}

// sameFunction spells a Spec as Megatron would, where there are two ways to say one thing.
func sameFunction(spec *model.Spec) *model.Spec {
	spec = spec.Clone()
	for _, layer := range allLayers(spec) {
		a := &layer.Attention
		if a.Rope.Scaling.Kind == "yarn" && a.Rope.Scaling.Factor != 1 {
			a.Rope.Scaling = yarnFrom(a.Rope.Scaling).scaling()
		}
		if a.Heads == 1 && a.QKNorm == model.QKNormAllHeads {
			a.QKNorm = model.QKNormPerHead
		}
	}
	return spec
}
