package model

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var (
	castTypes = []tensor.DType{tensor.BF16, tensor.F16, tensor.F32}
	dtypeKeys = []string{"torch_dtype", "dtype"}
)

// WithDType returns the config with every dtype that it states, nested ones too, set to dtype.
// A nil Config stays nil.
func (c *Config) WithDType(dtype tensor.DType) *Config {
	if c == nil || !slices.Contains(castTypes, dtype) {
		return c
	}
	edited, name, changed := c.edit(), torchtype.Name(dtype), false
	for _, settings := range append(lists.Convert(edited.root.Keys(), edited.root.Child), edited.root) {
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
		q, err := m.Quantise("fp8", nil)
		if err != nil {
			return nil, err
		}
		return q.Model, nil
	}
	if !slices.Contains(castTypes, dtype) {
		return nil, fmt.Errorf("cannot cast to %v; valid: bf16 f16 f32 fp8", dtype)
	}
	plain, err := m.decoded()
	if err != nil {
		return nil, err
	}
	cast := plain.clone()
	cast.Config = cast.Config.WithDType(dtype)
	for name, value := range cast.Values {
		if isSelection(name) {
			cast.Values[name] = shard.Cast(value, tensor.F32)
		} else if value.DType().IsFloat() {
			cast.Values[name] = shard.Cast(value, dtype)
		}
	}
	return cast, nil
}

func isSelection(name string) bool {
	return slices.ContainsFunc(selectionNames, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

// selectionNames is how the names of selection biases end, in parameters and in carried tensors.
var selectionNames = func() []string {
	suffixes := []string{"e_score_correction_bias", "expert_bias"}
	for _, role := range allRoles {
		if class := role.Class(); class == ClassSelection || class == ClassFloat32 {
			suffixes = append(suffixes, string(role))
		}
	}
	return suffixes
}()

// WithScaleFormatOf returns the config with the quantization_config of a release, if that says how
// FP8 scales must be made. A later cast to FP8 then makes them so. A nil Config stays nil.
func (c *Config) WithScaleFormatOf(release *Config) *Config {
	settings := release.section(quantisationKey)
	if c == nil || schemes.UsualFP8(settings) == schemes.UsualFP8(nil) {
		return c
	}
	edited := c.edit()
	edited.root.Set(quantisationKey, settings)
	return edited
}
