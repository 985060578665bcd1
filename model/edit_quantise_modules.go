package model

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/shard"
)

// This file chooses the modules to quantise.

// weight is one of a model's values, with what quantising needs to know of it.
type weight struct {
	// key is its name in Values, and name that of its Hugging Face tensor, which experts may share.
	key, name string
	// param has no Role if the weight is carried.
	param Param
	// fused is the same for the matrices that vLLM joins into one.
	fused            string
	projection, kept bool
	// grouped says that it shares a tensor with another role, by rows.
	grouped  bool
	encoding *shard.Encoding
}

func (w *weight) module() string { return strings.TrimSuffix(w.name, ".weight") }

func (w *weight) kind() string {
	if w.param.Role.OfExpert() {
		return "expert " + string(w.param.Role)
	}
	module := w.module()
	return cmp.Or(string(w.param.Role), module[strings.LastIndexByte(module, '.')+1:])
}

var (
	usualProjection = regexp.MustCompile(`\.\d+\.(.*\.)?((q|k|v|o|qkv|out|gate|up|gate_up|down|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|w[123]|wq_[ab]|wkv|wo_[ab])\.weight$`)
	// Towers, routers and DeepSeek-V4's compressors hold modules of those names too.
	neverQuantised = regexp.MustCompile(`vision|visual|audio|tower|projector|router|compressor`)
	expertNumber   = regexp.MustCompile(`experts\.\d+\..*`)
)

// fusedWith gives, for each module that vLLM joins to another, the first of them.
var fusedWith = map[string]string{
	"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1", "kv_a_proj_with_mqa": "q_a_proj", "wkv": "wq_a", "in_proj_z": "in_proj_qkv",
}

func fusedName(name string) string {
	module := strings.TrimSuffix(name, ".weight")
	dot := strings.LastIndexByte(module, '.') + 1
	return module[:dot] + cmp.Or(fusedWith[module[dot:]], module[dot:])
}

// listWeights returns the values of an unquantised model, in order.
func (m *Model) listWeights(names Names) (weights []*weight) {
	if m.Spec != nil {
		names, lastGrouped := names.For(m.Spec), map[Class]*weight{}
		for p := range m.Spec.Params() {
			name := names.Of(m.Spec, p)
			w := &weight{key: p.String(), name: name, param: p, fused: fusedName(name), projection: p.Role.Class() == ClassProjection}
			if w.projection && p.Role.OfExpert() && names.ExpertsAt(p.Layer) != PerExpert {
				w.name = names.ExpertModule(p.Layer) + stackedName(m.Spec, p)
			}
			if tensors, grouped := names.groupedFrom(m.Spec, p); grouped && names.ByKeyHead {
				if w.grouped = true; tensors == nil { // It lies in the tensor of the last grouped role.
					w.name = lastGrouped[p.Role.Class()].name
					w.fused = fusedName(w.name)
				}
				lastGrouped[p.Role.Class()] = w
			}
			weights = append(weights, w)
		}
	}
	for _, name := range m.Carried {
		value := m.Values[name]
		usual := m.Spec == nil && len(value.Shape()) == 2 && value.Shape().Elements() > 0 && isWideFloat(value.DType()) && usualProjection.MatchString(name)
		weights = append(weights, &weight{key: name, name: name, fused: fusedName(name), projection: usual && !neverQuantised.MatchString(name)})
	}
	return weights
}

// stackedName returns the last name of the stacked tensor that holds an expert's matrix.
func stackedName(spec *Spec, p Param) string {
	switch {
	case p.Role == Down:
		return "down_proj"
	case spec.Layer(p.Layer).MoE.Activation.Gated():
		return "gate_up_proj"
	}
	return "up_proj"
}

// keep marks the weights that a glob names, by their own name or that of a module around them, and those
// that vLLM joins to them: it cannot load a matrix of which only a part is quantised.
func (q *quantiser) keep(globs []string) error {
	fused := map[string]bool{}
	for _, glob := range globs {
		if _, err := path.Match(glob, ""); err != nil {
			return fmt.Errorf("--keep %q: %w", glob, err)
		}
		found := false
		for _, w := range q.weights {
			if matchesModule(glob, w.name) {
				w.kept, fused[w.fused], found = true, true, true
			}
		}
		if !found {
			return fmt.Errorf("--keep %q matches no module; it takes Hugging Face names, such as '*.self_attn' or 'model.layers.0.*'", glob)
		}
	}
	var added []string
	keptExperts := map[string]bool{}
	for _, w := range q.weights {
		if w.projection && !w.kept && fused[w.fused] {
			w.kept, added = true, append(added, w.module())
		}
		if module := expertNumber.ReplaceAllString(w.fused, ""); w.projection && module != w.fused {
			if kept, seen := keptExperts[module]; seen && kept != w.kept {
				q.SplitsExperts = true
			}
			keptExperts[module] = w.kept
		}
	}
	if len(added) > 0 {
		q.warnf("--keep also keeps %s, such as %s: vLLM joins them to kept ones, and needs all or none quantised", display.Count(len(added), "other module"), added[0])
	}
	if q.SplitsExperts {
		q.warnf("--keep takes only some of a layer's routed experts; vLLM needs all or none of them quantised")
	}
	return nil
}

func matchesModule(glob, name string) bool {
	for end := len(name); end > 0; end = strings.LastIndexByte(name[:end], '.') {
		if matched, _ := path.Match(glob, name[:end]); matched {
			return true
		}
	}
	return false
}
