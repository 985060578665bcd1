package model

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var (
	torchNames = map[tensor.DType]string{tensor.BF16: "bfloat16", tensor.F16: "float16", tensor.F32: "float32"}
	dtypeKeys  = []string{"torch_dtype", "dtype"}

	// projections are the matrices that block FP8 quantises.
	projections = []Role{
		Query, Key, Value, Output, QueryDown, KVDown, KVUp,
		DenseGate, DenseUp, DenseDown, SharedGate, SharedUp, SharedDown, Gate, Up, Down,
	}
)

// WithDType returns the config with every dtype that it states, nested ones too, set to dtype.
// A nil Config stays nil.
func (c *Config) WithDType(dtype tensor.DType) *Config {
	name, known := torchNames[dtype]
	if c == nil || !known {
		return c
	}
	edited, changed := c.edit(), false
	for _, settings := range append(mapped(edited.root.Keys(), edited.root.Child), edited.root) {
		for _, key := range dtypeKeys {
			value := settings.Value(key)
			if stated, ok := value.(string); ok && stated != name {
				settings.Set(key, name)
				changed = true
			}
		}
	}
	if !changed {
		return c
	}
	return edited
}

// Cast returns the model with its float tensors rounded to BF16, F16 or F32. F8E4M3 instead stores
// the projections as FP8 in blocks of 128 x 128, as DeepSeek-V3 does, with scales that are powers of
// two if the config says scale_fmt ue8m0. Selection biases are always F32: rounding them changes
// which experts are chosen.
func (m *Model) Cast(dtype tensor.DType) (*Model, error) {
	if dtype == tensor.F8E4M3 {
		return m.castToFP8()
	}
	if _, known := torchNames[dtype]; !known {
		return nil, fmt.Errorf("cannot cast to %v; valid: bf16 f16 f32 fp8", dtype)
	}
	plain, err := m.decoded()
	if err != nil {
		return nil, err
	}
	cast := plain.clone()
	cast.Config = cast.Config.WithDType(dtype)
	for name, value := range cast.Values {
		if isSelectionBias(name) {
			cast.Values[name] = shard.Cast(value, tensor.F32)
		} else if value.DType().IsFloat() {
			cast.Values[name] = shard.Cast(value, dtype)
		}
	}
	return cast, nil
}

// isSelectionBias also knows the names that the bias has in carried tensors.
func isSelectionBias(name string) bool {
	return slices.ContainsFunc([]string{string(SelectionBias), "e_score_correction_bias", "expert_bias"},
		func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

func (m *Model) castToFP8() (*Model, error) {
	target := Quantisation{FP8, [2]int{fp8Block, fp8Block}}
	if q, err := m.Quantisation(); err == nil && q == target {
		return m, nil // encoding again could only lose
	}
	if m.Spec == nil {
		return nil, errors.New("fp8 needs a known family, which says what the projections are")
	}
	plain, err := m.decoded()
	if err != nil {
		return nil, err
	}
	config, err := ConfigFor(plain.Spec, plain.Config)
	if err != nil {
		return nil, err
	}
	cast, encode := plain.clone(), shard.EncodeFP8
	if m.Config.powerOfTwoScales() {
		encode = shard.EncodeFP8PowerOfTwo
	}
	for p := range m.Spec.Params() {
		weight := plain.Values[p.String()]
		if p.Role == SelectionBias {
			cast.Values[p.String()] = shard.Cast(weight, tensor.F32)
		} else if slices.Contains(projections, p.Role) {
			codes, scales := p, p
			codes.State, scales.State = Codes, Scales
			cast.Values[codes.String()], cast.Values[scales.String()] = encode(weight, target.Block)
			delete(cast.Values, p.String())
		}
	}
	names, _ := config.Names() // ConfigFor has found the family
	cast.Config = config.WithDType(plain.value(Param{Role: Embedding}, "").DType()).edit()
	cast.Config.root.Set(quantisationKey, fp8Settings(cast.plainModules(names), m.Config.powerOfTwoScales()))
	return cast, nil
}

// plainModules names the modules whose matrices are not quantised, which loaders must be told.
func (m *Model) plainModules(names Names) []string {
	tensors := []string{names.Of(m.Spec, Param{Role: Head})}
	for p := range m.Spec.Params() {
		if p.Role == RouterWeight || p.Role == SharedScale || p.Role == MTPProjection {
			tensors = append(tensors, names.Of(m.Spec, p))
		}
	}
	for _, name := range m.Carried {
		if strings.HasSuffix(name, ".weight") && len(m.Values[name].Shape()) == 2 {
			tensors = append(tensors, name)
		}
	}
	return mapped(tensors, func(name string) string { return strings.TrimSuffix(name, ".weight") })
}

func fp8Settings(plainModules []string, powerOfTwo bool) *pyjson.Object {
	settings := pyjson.New()
	settings.Set("activation_scheme", "dynamic")
	settings.Set("fmt", "e4m3")
	settings.Set("quant_method", string(FP8))
	settings.Set("weight_block_size", []int{fp8Block, fp8Block})
	if powerOfTwo {
		settings.Set("scale_fmt", "ue8m0")
	}
	settings.Set("modules_to_not_convert", plainModules)
	settings.Set("ignored_layers", plainModules) // older releases of vLLM read only this
	return settings
}
