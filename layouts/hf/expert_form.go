package hf

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// The stacked tensors of a layer's experts.
const (
	gateUpName = "gate_up_proj"
	downName   = "down_proj"
)

// stackedMTPKey is the metadata by which hf-fused, which stacks all experts, keeps Model.StackedMTP.
const stackedMTPKey = "stacked_mtp"

// stackedMTP returns Model.StackedMTP.
func (s *source) stackedMTP() bool {
	if s.markedFused() {
		return s.metadata[stackedMTPKey] != ""
	}
	published, _ := s.config.Names() // the family is known
	return published.MTP.PerExpert && len(s.spec.MTP) > 0 && !s.names.MTP.PerExpert
}

func (s *source) markedFused() bool { return s.metadata[layoutKey] == Fused.Name() }

// findExpertForm decides whether the experts are as published or fused, from the first MoE layer.
// The binder then holds every other layer to the same form.
func (s *source) findExpertForm() error {
	layer := slices.IndexFunc(slices.Concat(s.spec.Layers, s.spec.MTP), func(l model.Layer) bool { return l.MoE.Experts > 0 })
	if layer < 0 {
		return nil
	}
	single := s.names.Of(s.spec, model.Param{Role: model.Down, Layer: layer})
	if s.names.SinglyIfQuantised && s.tensors[codesName(s.tensors.schemeOf(s.schemes, single), single)] != nil {
		s.names.Experts = model.PerExpert // also as its dequantised copies have them
		return nil
	}
	fused := s.names.Fused()
	if s.stacked(fused, layer, downName) == nil {
		fused.MoE = s.names.MoE // fused by a tool that did not rename the module as transformers does
	}
	moe := s.spec.Layer(layer).MoE
	gateUp, down := s.stacked(fused, layer, gateUpName), s.stacked(fused, layer, downName)
	isFused := down != nil && s.names.Experts == model.PerExpert || s.markedFused()
	scheme := s.tensors.schemeOf(s.schemes, fused.ExpertModule(layer)+downName)
	if !isFused && gateUp != nil && down != nil && (scheme == nil || !schemes.Packed(scheme)) {
		// When H is I or 2I, one tensor is square and fits either form. The other then decides.
		isFused = gateUp[1:].Equal(tensor.Shape{2 * moe.Width, s.spec.Hidden}) && down[1:].Equal(tensor.Shape{s.spec.Hidden, moe.Width})
	}
	if !isFused {
		return nil
	}
	if err := s.refuseAmbiguous(fused.ExpertModule(layer)+gateUpName, moe); err != nil {
		return err
	}
	fused.ZeroExpertRows = fused.ZeroExpertRows && gateUp != nil && gateUp[0] > moe.Experts
	if fused.ZeroExpertRows {
		s.omitZeroExpertRows(fused)
	}
	if s.names.Experts != model.Fused || s.markedFused() {
		s.checkpoint.Layout = Fused.Name()
	}
	s.names = fused
	return nil
}

// stacked returns the shape of a stacked tensor or of its codes, or nil if there is none.
func (s *source) stacked(names model.Names, layer int, name string) tensor.Shape {
	name = names.ExpertModule(layer) + name
	if stored := s.tensors[codesName(s.tensors.schemeOf(s.schemes, name), name)]; stored != nil && len(stored.Shape()) > 0 {
		return stored.Shape()
	}
	return nil
}

// refuseAmbiguous refuses the fused tensors that their shapes do not explain, unless the metadata or --from says hf-fused.
func (s *source) refuseAmbiguous(name string, moe model.MoE) error {
	var doubt string
	switch scheme := s.tensors.schemeOf(s.schemes, name); {
	case s.markedFused() || s.saidFused:
		return nil
	case s.names.Experts == model.Interleaved:
		doubt = "whether its gate and up rows are still interleaved"
	case scheme != nil && moe.Width%schemes.Tile(scheme, tensor.Shape{moe.Width, s.spec.Hidden})[0] != 0:
		doubt = fmt.Sprintf("whether any %v block spans the gate's last rows and the up's first", scheme)
	default:
		return nil
	}
	return fmt.Errorf("%s: %s is ambiguous: it is [E, 2I, H], but nothing says %s; if it is the gate, then the up, each by itself, give --from %s",
		s.where, name, doubt, Fused.Name())
}

func (s *source) omitZeroExpertRows(names model.Names) {
	for i, layer := range s.spec.Layers {
		name := names.ExpertModule(i) + gateUpName
		if stored := s.tensors[name]; stored != nil && layer.MoE.ZeroExperts > 0 {
			rows := tensor.Info{DType: stored.DType(), Shape: tensor.Shape{layer.MoE.ZeroExperts, 2 * layer.MoE.Width, s.spec.Hidden}}
			s.omit(unusedRule, fmt.Sprintf("%s[%d:]", name, layer.MoE.Experts), rows)
		}
	}
}
