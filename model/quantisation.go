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

const quantisationKey, olderQuantisationKey = "quantization_config", "compression_config"

// quantisationKeys are true only of quantised weights.
var quantisationKeys = []string{quantisationKey, olderQuantisationKey, "expert_dtype"}

// Schemes returns the number formats that quantization_config describes, and refuses one that cannot
// be decoded. A nil Config has none.
func (c *Config) Schemes() (schemes.Set, error) {
	settings := c.quantisationSettings()
	if settings == nil {
		return nil, nil
	}
	set, err := schemes.FromConfig(settings)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", quantisationKey, err)
	}
	return set, nil
}

func (c *Config) quantisationSettings() *pyjson.Object {
	return cmp.Or(c.section(quantisationKey), c.section(olderQuantisationKey))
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
	if c.quantisationSettings() == nil {
		return c
	}
	return c.Without(quantisationKeys...)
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
		return cmp.Or(set.Of(func(part schemes.Part) tensor.Info { return infoOf(m.Values[p.in(part).String()]) }), set[0]), nil
	}
}

func infoOf(v shard.Value) tensor.Info {
	if v == nil {
		return tensor.Info{}
	}
	return tensor.Info{DType: v.DType(), Shape: v.Shape()}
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
	set, _ := m.Config.Schemes()
	return slices.ContainsFunc(m.Carried, func(name string) bool { return m.isCarriedCodes(set, name) })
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

// CheckDecodable says why a carried tensor that is quantised could not be decoded. Parameters are checked when they are bound.
func (m *Model) CheckDecodable() error {
	stacked := func(name string) bool { return len(m.Values[name].Shape()) > 2 && m.Values[name].DType().Size() == 1 }
	if slices.ContainsFunc(m.Carried, stacked) { // They may be sound, though only a known family can read them.
		return nil
	}
	_, err := (&Model{Config: m.Config, Values: m.Values, Carried: m.Carried}).decoded()
	return err
}

func (m *Model) decoded() (*Model, error) {
	config, quantised := m.Config.Unquantised(), m.hasCodes()
	if !quantised && (config == m.Config || m.Quantised()) {
		return m, nil
	}
	stored, err := m.storedMatrices()
	if err != nil {
		return nil, err
	}
	plain, decodedAs := m.clone(), map[string]string{}
	plain.Config = config
	for _, s := range stored {
		if err := plain.decode(s); err != nil {
			return nil, err
		}
		decodedAs[s.parts[0]] = s.key
	}
	for i, name := range plain.Carried {
		if plain.Carried[i] = cmp.Or(decodedAs[name], name); quantised && schemes.IsCalibration(name) {
			delete(plain.Values, name)
		}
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
func (m *Model) decode(s storedMatrix) (err error) {
	if codes := m.Values[s.parts[0]]; codes != nil && len(codes.Shape()) > 2 {
		return fmt.Errorf("%s: stacked quantised tensors can be decoded only in a known family", s.parts[0])
	}
	parts, err := m.partsOf(s)
	if err != nil {
		return err
	}
	for _, key := range s.parts {
		delete(m.Values, key)
	}
	if m.Values[s.key], err = shard.Decode(s.scheme, parts...); err != nil {
		return fmt.Errorf("%s: %w", s.key, err)
	}
	return nil
}

// partsOf returns each part as a matrix, which a carried global scale is not.
func (m *Model) partsOf(s storedMatrix) (parts []shard.Value, err error) {
	for i, part := range s.scheme.Parts() {
		value := m.Values[s.parts[i]]
		if value == nil {
			return nil, fmt.Errorf("%s is %v, but its %s %s are missing", s.key, s.scheme, part.State, s.parts[i])
		}
		if value, err = reshaped(value, part.Unfold(value.Shape())); err != nil {
			return nil, err
		}
		parts = append(parts, value)
	}
	return parts, nil
}

func reshaped(v shard.Value, shape tensor.Shape) (shard.Value, error) {
	if v.Shape().Equal(shape) {
		return v, nil
	}
	return shard.Compose(shard.Reshape(shard.Param("", v.Shape()), shape), shard.Values{"": v})
}
