package lora

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// PeftConfigFile marks the directory of one of peft's adapters.
const PeftConfigFile = "adapter_config.json"

// peftKey splits a tensor's name into its module and what it is to that. Some trainers leave the adapter's name in.
var peftKey = regexp.MustCompile(`^(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?$`)

// peftModule holds the tensors of one adapted module.
type peftModule struct {
	name            string
	a, b, magnitude *shard.Stored
	embedding       bool
}

type peft struct {
	*peftConfig
	modules map[string]*peftModule
	// saved holds whole tensors, by their names in the model.
	saved map[string]*shard.Stored
}

// Peft returns the adapter that an adapter_config.json and its tensors make.
func Peft(config []byte, tensors map[string]*shard.Stored) (*Adapter, error) {
	c, err := parsePeftConfig(config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", PeftConfigFile, err)
	}
	p := &peft{c, map[string]*peftModule{}, map[string]*shard.Stored{}}
	a := &Adapter{Format: "peft", Base: c.text("base_model_name_or_path"), Rank: int(c.rank), Alpha: c.alpha, Features: c.features(), Tensors: tensors, Changes: p.changes}
	a.Unsupported = c.unsupported()
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		a.Unsupported = cmp.Or(a.Unsupported, p.addTensor(strings.TrimPrefix(name, "base_model.model."), tensors[name]))
		a.Unties = a.Unties || strings.Contains(name, ".lm_head.") || strings.Contains(name, ".embed_tokens.") || strings.Contains(name, ".lora_embedding_")
	}
	a.Modules = slices.Sorted(maps.Keys(p.modules))
	for _, name := range a.Modules {
		a.Unsupported = cmp.Or(a.Unsupported, p.modules[name].check(c.isSet("use_dora")))
	}
	return a, nil
}

// addTensor puts a tensor with its module.
func (p *peft) addTensor(name string, stored *shard.Stored) error {
	match := peftKey.FindStringSubmatch(name)
	if match == nil {
		name = strings.NewReplacer(".base_layer.", ".", ".modules_to_save.default.", ".").Replace(name)
		if strings.Contains(name, ".lora_") || p.saved[name] != nil {
			return fmt.Errorf("%s has no use in a merge", name)
		}
		p.saved[name] = stored
		return nil
	}
	m := cmp.Or(p.modules[match[1]], &peftModule{name: match[1]})
	kind, embedding := strings.CutPrefix(match[2], "embedding_")
	slot := map[string]**shard.Stored{"A": &m.a, "B": &m.b, "magnitude_vector": &m.magnitude}[kind]
	if *slot != nil {
		return fmt.Errorf("%s has its lora_%s twice", m.name, kind)
	}
	*slot = stored
	m.embedding = m.embedding || embedding
	p.modules[m.name] = m
	return nil
}

func (m *peftModule) check(dora bool) error {
	switch {
	case m.a == nil || m.b == nil:
		return fmt.Errorf("%s lacks its lora_A or its lora_B", m.name)
	case len(m.a.Shape()) != 2 || len(m.b.Shape()) != 2 || m.a.Shape()[0] != m.b.Shape()[1] || m.a.Shape().Elements() == 0:
		return fmt.Errorf("%s has factors of shapes %v and %v; want [r, in] and [out, r]", m.name, m.a.Shape(), m.b.Shape())
	case dora != (m.magnitude != nil):
		return fmt.Errorf("use_dora is %v, which does not go with whether %s has a lora_magnitude_vector", dora, m.name)
	case dora && m.embedding:
		return fmt.Errorf("%s is an embedding with DoRA, which moeckpt cannot merge; use merge_and_unload in peft", m.name)
	}
	return nil
}

func (p *peft) changes(m *model.Model) (changes []Change, err error) {
	index := newModuleIndex(m)
	for _, name := range slices.Sorted(maps.Keys(p.saved)) {
		target, found := index.whole(name)
		if !found {
			return nil, NoModule(name)
		}
		changes = append(changes, Change{Module: name, Target: target, Replacement: p.saved[name]})
	}
	var stacks []stack
	for _, name := range slices.Sorted(maps.Keys(p.modules)) {
		module := p.modules[name]
		if target, found := index.whole(name + ".weight"); found {
			change, err := p.matrixChange(module, target)
			if err != nil {
				return nil, err
			}
			changes = append(changes, change)
			continue
		}
		s, err := p.stackOf(module, index)
		if err != nil {
			return nil, err
		}
		stacks = append(stacks, s)
	}
	stackChanges, err := p.stackChanges(stacks, index.form)
	return append(changes, stackChanges...), err
}

func (p *peft) matrixChange(m *peftModule, target shard.Expr) (c Change, err error) {
	name, parameter := m.name, p.targets(m.name+".weight")
	if parameter {
		name += ".weight"
	}
	c = Change{Module: m.name, Target: target, Rank: m.a.Shape()[0], RoundsDelta: parameter || m.embedding}
	b, a := viewOf(m.b), viewOf(m.a)
	if m.embedding {
		b, a = transposed(a), transposed(b)
	}
	if m.magnitude != nil {
		c.Magnitudes, err = m.magnitude, CheckShape(m.name+".lora_magnitude_vector", m.magnitude.Shape(), b.Shape[:1])
	}
	if err := cmp.Or(CheckShape("the product of "+m.name, tensor.Shape{b.Shape[0], a.Shape[1]}, target.Shape()), err); err != nil {
		return c, err
	}
	left, right := Factor{Batch: shard.StoredView(b)}, Factor{Batch: shard.StoredView(a)}
	c.Factors = func(int) (_, _ Factor) { return left, right }
	c.Scale, err = p.scale(name, c.Rank)
	return c, err
}

func viewOf(s *shard.Stored) tensor.View { return s.Chunks()[0].View }

// transposed swaps the last two axes.
func transposed(v tensor.View) tensor.View {
	n := len(v.Shape)
	v.Shape, v.Strides = slices.Clone(v.Shape), slices.Clone(v.Strides)
	slices.Reverse(v.Shape[n-2:])
	slices.Reverse(v.Strides[n-2:])
	return v
}
