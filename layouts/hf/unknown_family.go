package hf

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A model of no known family has only names to go by. Its Values are its tensors as published, so
// fused experts are opened as the tensors that they were made from, and both forms compare equal.

// styleKey says in a fused file's metadata which style the experts had before.
const styleKey = "moeckpt.unfused"

// style is a published form of experts: the names of each one's gate, up and down, or transposedStyle.
type style string

const (
	usualStyle      style = "gate_proj,up_proj,down_proj"
	mixtralStyle    style = "w1,w3,w2"
	transposedStyle style = "transposed" // gate_up_proj [E, H, 2I] and down_proj [E, I, H]
)

// leaves pairs the last part of an expert's tensor name with the suffix of the fused tensor.
// The parts of schemes are among them, but for those that stayWithExpert.
func leaves() [][2]string {
	pairs := [][2]string{weightLeaf, {"bias", "_bias"}}
	for _, scheme := range schemes.All() {
		for _, part := range scheme.Parts() {
			if pair := [2]string{part.Name(".weight")[1:], part.Suffix}; !part.Global() && !slices.Contains(pairs, pair) {
				pairs = append(pairs, pair)
			}
		}
	}
	return pairs
}

// staysWithExpert reports whether a tensor is left out of the stacks: it has no rows by which to join gate and up.
func staysWithExpert(name string, value shard.Value) bool {
	return schemes.IsCalibration(name) || strings.Contains(name, ".weight_") && len(value.Shape()) < 2
}

var weightLeaf = [2]string{"weight", ""}

var expertTensor = regexp.MustCompile(`^((?:.*\.)?experts\.)(?:\d+\.(gate_proj|up_proj|down_proj|w[123])\.|` + gateUpName + `$)`)

// fusedPlacement states one fused tensor, given its parts' names and the shape of each.
func fusedPlacement(module string, parts []string, leaf [2]string, experts int, shape tensor.Shape) shard.Placement {
	stack := make([]shard.Expr, experts)
	for expert := range stack {
		var joined []shard.Expr
		for _, part := range parts {
			joined = append(joined, shard.Param(expertName(module, expert, part, leaf), shape))
		}
		stack[expert] = shard.Concat(0, joined...)
	}
	return shard.Placement{Name: module + fusedName(parts) + leaf[1], Expr: shard.Stack(stack...)}
}

func expertName(module string, expert int, part string, leaf [2]string) string {
	return module + strconv.Itoa(expert) + "." + part + "." + leaf[0]
}

func fusedName(parts []string) string {
	if len(parts) == 2 {
		return gateUpName
	}
	return downName
}

// groups returns the parts of gate_up_proj, then that of down_proj.
func (s style) groups() [][]string {
	parts := strings.Split(string(s), ",")
	return [][]string{parts[:2], parts[2:]}
}

// stackedForm tells the form of a module's experts from the shapes of its two stacked tensors. It
// returns PerExpert if it cannot: they are missing, quantised, or have biases and so may be interleaved.
func stackedForm[V shard.Value](tensors map[string]V, module string) model.ExpertForm {
	gateUp, hasGateUp := tensors[module+gateUpName]
	down, hasDown := tensors[module+downName]
	_, hasBias := tensors[module+gateUpName+"_bias"]
	if !hasGateUp || !hasDown || hasBias || len(down.Shape()) != 3 || gateUp.DType().Size() == 1 || down.Shape().Elements() == 0 {
		return model.PerExpert
	}
	switch d := down.Shape(); {
	case gateUp.Shape().Equal(tensor.Shape{d[0], 2 * d[2], d[1]}):
		return model.Fused
	case gateUp.Shape().Equal(tensor.Shape{d[0], d[2], 2 * d[1]}):
		return model.Transposed
	}
	return model.PerExpert
}

func (s *source) readPlain(asStored bool) error {
	var placements []shard.Placement
	for _, name := range slices.Sorted(maps.Keys(s.tensors)) {
		s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(s.tensors[name])...)
		if module, ok := strings.CutSuffix(strings.TrimSuffix(name, "_packed"), gateUpName); ok && strings.HasSuffix(module, "experts.") {
			if s.metadata[styleKey] != "" || stackedForm(s.tensors, module) == model.Fused {
				s.checkpoint.Layout = Fused.Name()
				placements = append(placements, s.unfuse(module)...)
			}
		}
	}
	if asStored {
		placements = nil
	}
	values, err := s.bindPlain(placements)
	s.checkpoint.Model = &model.Model{Config: s.config, Values: values, Carried: slices.Sorted(maps.Keys(values))}
	return err
}

// unfuse states the fused tensors of a module in terms of the published ones.
func (s *source) unfuse(module string) (placements []shard.Placement) {
	published := style(s.metadata[styleKey])
	if published == transposedStyle && stackedForm(s.tensors, module) == model.Fused {
		for _, name := range []string{module + gateUpName, module + downName} {
			shape := s.tensors[name].Shape()
			placements = append(placements, transposed(name, tensor.Shape{shape[0], shape[2], shape[1]}))
		}
		return placements
	}
	if published != mixtralStyle {
		published = usualStyle
	}
	for _, parts := range published.groups() {
		for _, leaf := range leaves() {
			stored := s.tensors[module+fusedName(parts)+leaf[1]]
			if stored == nil || len(stored.Shape()) < 2 {
				continue
			}
			shape := slices.Clone(stored.Shape()[1:])
			shape[0] /= len(parts)
			if s.unfused += stored.Shape()[0]; s.unfused > maxUnfused {
				return []shard.Placement{{Name: module, Expr: shard.Invalid(fmt.Errorf("more than %d experts in all", model.MaxExperts))}}
			}
			placements = append(placements, fusedPlacement(module, parts, leaf, stored.Shape()[0], shape))
		}
	}
	return placements
}

// maxUnfused bounds the slices taken from fused tensors, of which an expert has at least two.
const maxUnfused = 2 * model.MaxExperts

func transposed(name string, shape tensor.Shape) shard.Placement {
	return shard.Placement{Name: name, Expr: shard.Transpose(shard.Param(name, shape))}
}

// bindPlain returns what the placed tensors hold, and all others as they are.
func (s *source) bindPlain(placements []shard.Placement) (shard.Values, error) {
	placed := map[string]*shard.Stored{}
	for _, p := range placements {
		placed[p.Name] = s.tensors[p.Name]
	}
	var binder shard.Binder
	if err := binder.Bind(s.where, placed, placements); err != nil {
		return nil, err
	}
	values, err := binder.Values()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", s.where, err)
	}
	for name, stored := range s.tensors {
		if placed[name] != nil {
			continue
		}
		if values[name] != nil {
			return nil, fmt.Errorf("%s: %s is stored both by itself and fused", s.where, name)
		}
		values[name] = stored
	}
	return values, nil
}

// fusePlain states the tensors of a model without a Spec, with its experts fused.
func fusePlain(m *model.Model) ([]shard.Placement, style, error) {
	f := fuser{values: m.Values, fused: map[string]bool{}}
	for _, name := range m.Carried {
		if match := expertTensor.FindStringSubmatch(name); match != nil && !f.fused[name] && !staysWithExpert(name, m.Values[name]) {
			if err := f.fuse(match[1], match[2]); err != nil {
				return nil, "", fmt.Errorf("%s: %w", name, err)
			}
			if !f.fused[name] {
				return nil, "", fmt.Errorf("%s cannot be fused: experts must be numbered from 0 with no gap, and hold only weights, biases and scales", name)
			}
		}
	}
	if f.style == "" {
		return nil, "", errors.New("nothing to fuse: no tensor has a name such as experts.0.gate_proj.weight or experts.0.w1.weight")
	}
	for _, name := range m.Carried {
		if !f.fused[name] {
			f.placements = append(f.placements, shard.Placement{Name: name, Expr: shard.Param(name, m.Values[name].Shape())})
		}
	}
	return f.placements, f.style, nil
}

type fuser struct {
	values     shard.Values
	style      style
	fused      map[string]bool
	placements []shard.Placement
}

// fuse places the experts of a module. part is the name of one of their matrices, or empty if they are stacked.
func (f *fuser) fuse(module, part string) error {
	found := transposedStyle
	if part != "" {
		if found = usualStyle; strings.HasPrefix(part, "w") {
			found = mixtralStyle
		}
	}
	if f.style != "" && f.style != found {
		return fmt.Errorf("the experts are stored in two ways (%s and %s)", f.style, found)
	}
	if f.style = found; found != transposedStyle {
		return f.stack(module)
	}
	if stackedForm(f.values, module) != model.Transposed {
		return errors.New("is stacked in a form that only a known family could explain")
	}
	for _, name := range []string{module + gateUpName, module + downName} {
		f.placements, f.fused[name] = append(f.placements, transposed(name, f.values[name].Shape())), true
	}
	return nil
}

func (f *fuser) stack(module string) error {
	groups, experts := f.style.groups(), 0
	weight := weightLeaf
	if packed := [2]string{"weight_packed", "_packed"}; f.values[expertName(module, 0, groups[1][0], packed)] != nil {
		weight = packed
	}
	for f.values[expertName(module, experts, groups[1][0], weight)] != nil {
		experts++
	}
	for _, parts := range groups {
		for _, leaf := range leaves() {
			first := f.values[expertName(module, 0, parts[0], leaf)]
			if first == nil && leaf == weight {
				return fmt.Errorf("%s is missing", expertName(module, 0, parts[0], leaf))
			} else if first == nil || staysWithExpert(expertName(module, 0, parts[0], leaf), first) {
				continue
			}
			f.placements = append(f.placements, fusedPlacement(module, parts, leaf, experts, first.Shape()))
			for expert := range experts {
				for _, part := range parts {
					f.fused[expertName(module, expert, part, leaf)] = true
				}
			}
		}
	}
	return nil
}
