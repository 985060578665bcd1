package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const quantisationKey = "quantization_config"

// Schemes returns the number formats that quantization_config describes, and refuses one that cannot
// be decoded. A nil Config has none.
func (c *Config) Schemes() (schemes.Set, error) {
	settings := c.section(quantisationKey)
	if settings == nil {
		return nil, nil
	}
	set, err := schemes.FromConfig(settings)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", quantisationKey, err)
	}
	return set, nil
}

func (c *Config) section(key string) *pyjson.Object {
	if c == nil {
		return nil
	}
	return cmp.Or(c.root.Child(key), c.text().Child(key))
}

// Unquantised returns the config without its quantization_config and the keys that go with it.
// A nil Config stays nil.
func (c *Config) Unquantised() *Config {
	const olderKey = "compression_config"
	if c.section(quantisationKey) == nil && c.section(olderKey) == nil {
		return c
	}
	return c.Without(quantisationKey, olderKey, "expert_dtype")
}

// Without returns the config without some keys. One that has none of them, or is nil, stays as it is.
func (c *Config) Without(keys ...string) *Config {
	if c == nil || !slices.ContainsFunc(keys, c.root.Has) && !slices.ContainsFunc(keys, c.text().Has) {
		return c
	}
	edited := c.edit()
	for _, key := range keys {
		edited.root.Delete(key)
		edited.text().Delete(key)
	}
	return edited
}

// schemes returns the formats of a model that has quantised tensors.
func (m *Model) schemes() (schemes.Set, error) {
	set, err := m.Config.Schemes()
	if err == nil && set == nil {
		err = fmt.Errorf("the weights are quantised, but no config has their %s; give one with --config", quantisationKey)
	}
	return set, err
}

// Scheme returns the format in which a parameter is stored, or nil if it is not quantised.
func (m *Model) Scheme(p Param) (schemes.Scheme, error) { return m.schemeFinder()(p) }

// schemeFinder returns Scheme for many parameters: it reads the config once.
func (m *Model) schemeFinder() func(Param) (schemes.Scheme, error) {
	set, err := m.schemes()
	return func(p Param) (schemes.Scheme, error) {
		switch {
		case m.value(p, Codes) == nil:
			return nil, nil
		case err != nil:
			return nil, err
		case len(set) == 1:
			return set[0], nil
		}
		return cmp.Or(set.Of(func(part schemes.Part) tensor.DType { return dtypeOf(m.Values[p.in(part).String()]) }), set[0]), nil
	}
}

func dtypeOf(v shard.Value) tensor.DType {
	if v == nil {
		return 0
	}
	return v.DType()
}

// Quantised reports whether the tensors themselves show quantisation, of any kind. If they do not,
// a quantization_config is left over from other weights.
func (m *Model) Quantised() bool {
	if m.Spec == nil {
		for name, value := range m.Values {
			if looksQuantised(name, value) {
				return true
			}
		}
	}
	return m.hasCodes()
}

// scaleSuffixes end the names that quantisers give to the scales of weights, activations and caches.
var scaleSuffixes = []string{"weight_scale", "_scale_inv", "input_scale", "_global_scale", ".k_scale", ".v_scale", "_scales", ".scales"}

// looksQuantised knows scales by name, and codes as matrices of narrow floats or of integers.
// Buffers of positions are I64, and attention masks have four axes.
func looksQuantised(name string, value shard.Value) bool {
	dtype, axes := value.DType(), len(value.Shape())
	if dtype.IsFloat() && dtype.Size() == 1 || !dtype.IsFloat() && dtype != tensor.Bool && dtype != tensor.I64 && (axes == 2 || axes == 3) {
		return true
	}
	return slices.ContainsFunc(scaleSuffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

func (m *Model) hasCodes() bool {
	if m.Spec != nil {
		for p := range m.Spec.Params() {
			if m.value(p, Codes) != nil {
				return true
			}
		}
	}
	return slices.ContainsFunc(m.Carried, m.isCarriedCodes)
}

// isCarriedCodes knows codes by their type, or by their name and their scheme's other parts.
func (m *Model) isCarriedCodes(name string) bool {
	dtype := m.Values[name].DType()
	return dtype == tensor.F8E4M3 || dtype == tensor.F8E5M2 || !dtype.IsFloat() && m.carriedScheme(schemes.All(), name) != nil
}

// carriedScheme returns the scheme of which a carried tensor is the codes, if all its parts are there.
func (m *Model) carriedScheme(set schemes.Set, codes string) schemes.Scheme {
	for _, scheme := range set {
		weight, named := scheme.Parts()[0].Weight(codes)
		lacks := func(part schemes.Part) bool { return !part.Accepts(dtypeOf(m.Values[part.Name(weight)])) }
		if named && !slices.ContainsFunc(scheme.Parts(), lacks) {
			return scheme
		}
	}
	return nil
}

// Dequantised returns the model with its quantised tensors decoded to BF16, and no
// quantization_config. A model that has neither is returned as it is. So is one without a Spec whose
// quantisation cannot be decoded: its tensors can still be compared and moved as they are stored.
func (m *Model) Dequantised() (*Model, error) {
	plain, err := m.decoded()
	if err != nil && m.Spec == nil {
		return m, nil
	}
	return plain, err
}

func (m *Model) decoded() (*Model, error) {
	config, quantised := m.Config.Unquantised(), m.hasCodes()
	if !quantised && (config == m.Config || m.Quantised()) {
		return m, nil
	}
	set, err := m.schemes()
	if quantised && err != nil {
		return nil, err
	}
	plain := m.clone()
	if plain.Config = config; !quantised {
		return plain, nil
	}
	if m.Spec != nil {
		schemeOf := m.schemeFinder()
		for p := range m.Spec.Params() {
			scheme, err := schemeOf(p)
			if scheme != nil {
				err = plain.decode(scheme, p.String(), func(part schemes.Part) string { return p.in(part).String() })
			}
			if err != nil {
				return nil, err
			}
		}
	}
	for i, name := range m.Carried {
		if plain.Values[name] == nil || !m.isCarriedCodes(name) {
			continue
		}
		scheme := cmp.Or(m.carriedScheme(set, name), set[0])
		weight, _ := scheme.Parts()[0].Weight(name)
		if len(m.Values[name].Shape()) != 2 {
			return nil, fmt.Errorf("%s: stacked quantised tensors can be decoded only in a known family", name)
		}
		if err := plain.decode(scheme, weight, func(part schemes.Part) string { return part.Name(weight) }); err != nil {
			return nil, err
		}
		plain.Carried[i] = weight
	}
	plain.Carried = slices.DeleteFunc(plain.Carried, func(name string) bool { return plain.Values[name] == nil })
	return plain, nil
}

// States returns every State that a parameter can have, the weight's own first.
func States() []State {
	states := []State{""}
	for _, part := range schemes.All().Parts() {
		if !slices.Contains(states, State(part.State)) {
			states = append(states, State(part.State))
		}
	}
	return states
}

// in returns the parameter that holds one part of p.
func (p Param) in(part schemes.Part) Param {
	p.State = State(part.State)
	return p
}

// decode replaces the parts of a matrix by the matrix.
func (m *Model) decode(scheme schemes.Scheme, name string, nameOf func(schemes.Part) string) (err error) {
	var parts []shard.Value
	for _, part := range scheme.Parts() {
		stored := nameOf(part)
		if m.Values[stored] == nil {
			return fmt.Errorf("%s is %v, but its %s %s are missing", name, scheme, part.State, stored)
		}
		parts = append(parts, m.Values[stored])
		delete(m.Values, stored)
	}
	if m.Values[name], err = shard.Decode(scheme, parts...); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}
