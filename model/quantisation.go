package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Method is a way of storing a matrix as codes and scales.
type Method string

// The methods, by their names in quantization_config.
const (
	FP8   Method = "fp8"   // E4M3 codes, and a scale for each block
	MXFP4 Method = "mxfp4" // two E2M1 codes a byte, and a power of two for each 32 inputs
)

const (
	quantisationKey = "quantization_config"
	mxGroup         = 32
	fp8Block        = 128
)

// Quantisation says how a model's quantised matrices are stored. The zero value is none.
type Quantisation struct {
	Method Method
	// Block is the rows and columns that share one FP8 scale.
	Block [2]int
}

// Quantisation reads quantization_config, and refuses a method that cannot be decoded.
// A nil Config has none.
func (c *Config) Quantisation() (Quantisation, error) {
	settings := c.section(quantisationKey)
	if settings == nil {
		return Quantisation{}, nil
	}
	k := &Keys{object: settings, err: new(error)}
	q := Quantisation{Method: Method(strings.ToLower(get(k, "quant_method", texts)))}
	switch q.Method {
	case MXFP4:
	case FP8:
		k.refuseOthers("fmt", "e4m3")
		k.refuseOthers("activation_scheme", "dynamic")
		block, listed := list(k, "weight_block_size", integers(1, maxSize, false))
		if q.Block = [2]int{fp8Block, fp8Block}; len(block) == len(q.Block) {
			q.Block = [2]int(block)
		} else if listed {
			k.fail("weight_block_size is %v; want two sizes", block)
		}
	default:
		k.fail("quant_method is %q; %s checkpoints cannot be read, only block FP8 and MXFP4: use the model's unquantised weights",
			q.Method, cmp.Or(strings.ToUpper(string(q.Method)), "such"))
	}
	if *k.err != nil {
		return Quantisation{}, fmt.Errorf("%s: %w", quantisationKey, *k.err)
	}
	return q, nil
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

// powerOfTwoScales reports whether the config promises its loader FP8 scales that are powers of two.
func (c *Config) powerOfTwoScales() bool {
	format, _ := c.section(quantisationKey).Get("scale_fmt")
	return format == "ue8m0"
}

// WithScaleFormatOf returns the config with the quantization_config of a release, if that says how
// FP8 scales must be made. A later cast to FP8 then makes them so. A nil Config stays nil.
func (c *Config) WithScaleFormatOf(release *Config) *Config {
	if c == nil || !release.powerOfTwoScales() {
		return c
	}
	edited := c.edit()
	edited.root.Set(quantisationKey, release.section(quantisationKey))
	return edited
}

// Names returns the names of the two tensors that stand for a quantised one.
func (q Quantisation) Names(name string) (codes, scales string) {
	if q.Method == MXFP4 {
		return name + "_blocks", name + "_scales"
	}
	return name, name + "_scale_inv"
}

// shape returns the shape of one state of a weight.
func (q Quantisation) shape(weight tensor.Shape, state State) (tensor.Shape, error) {
	switch {
	case state == "":
		return weight, nil
	case len(weight) != 2 || q.Method == MXFP4 && weight[1]%mxGroup != 0:
		return nil, fmt.Errorf("a weight of shape %v cannot be stored as %s", weight, q.Method)
	case q.Method == MXFP4 && state == Codes:
		return tensor.Shape{weight[0], weight[1] / 2}, nil
	case q.Method == MXFP4:
		return tensor.Shape{weight[0], weight[1] / mxGroup}, nil
	case state == Codes:
		return weight, nil
	}
	return tensor.Shape{(weight[0] + q.Block[0] - 1) / q.Block[0], (weight[1] + q.Block[1] - 1) / q.Block[1]}, nil
}

// packed gives MXFP4 codes the extra axis that they are stored with.
func (q Quantisation) packed(e shard.Expr, state State) shard.Expr {
	const groupBytes = mxGroup / 2
	if q.Method != MXFP4 || state != Codes || e.Err() != nil {
		return e
	}
	return shard.Reshape(e, tensor.Shape{e.Shape()[0], e.Shape()[1] / groupBytes, groupBytes})
}

// Decode returns the BF16 matrix that codes and scales stand for.
func (q Quantisation) Decode(codes, scales shard.Value) (shard.Value, error) {
	if q.Method == MXFP4 {
		return shard.DecodeMXFP4(codes, scales)
	}
	return shard.DecodeFP8(codes, scales, q.Block)
}

// Quantisation returns how the model's quantised tensors are stored, or the zero value if it has
// none, whatever its Config says.
func (m *Model) Quantisation() (Quantisation, error) {
	if !m.hasCodes() {
		return Quantisation{}, nil
	}
	q, err := m.Config.Quantisation()
	if err == nil && q.Method == "" {
		err = fmt.Errorf("the weights are quantised, but no config has their %s; give one with --config", quantisationKey)
	}
	return q, err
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

func (m *Model) isCarriedCodes(name string) bool {
	dtype := m.Values[name].DType()
	base, packed := strings.CutSuffix(name, "_blocks")
	return dtype == tensor.F8E4M3 || dtype == tensor.F8E5M2 || packed && dtype == tensor.U8 && m.Values[base+"_scales"] != nil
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
	q, err := m.Quantisation()
	if err != nil {
		return nil, err
	}
	config := m.Config.Unquantised()
	if q.Method == "" && (config == m.Config || m.Quantised()) {
		return m, nil
	}
	plain := m.clone()
	plain.Config = config
	if m.Spec != nil {
		for p := range m.Spec.Params() {
			codes, scales := p, p
			codes.State, scales.State = Codes, Scales
			if m.value(p, Codes) != nil {
				err = cmp.Or(err, plain.decode(q, p.String(), codes.String(), scales.String()))
			}
		}
	}
	for _, name := range m.Carried {
		if m.isCarriedCodes(name) {
			codes, scales := q.Names(name)
			err = cmp.Or(err, plain.decode(q, name, codes, scales))
		}
	}
	if err != nil {
		return nil, err
	}
	plain.Carried = slices.DeleteFunc(plain.Carried, func(name string) bool { return plain.Values[name] == nil })
	return plain, nil
}

// decode replaces codes and scales by their matrix.
func (m *Model) decode(q Quantisation, name, codesName, scalesName string) error {
	codes, scales := m.Values[codesName], m.Values[scalesName]
	switch {
	case codes == nil || len(codes.Shape()) != 2:
		return fmt.Errorf("%s: stacked quantised tensors can be decoded only in a known family", name)
	case scales == nil:
		return fmt.Errorf("%s is %v, but its scales %s are missing", name, codes.DType(), scalesName)
	}
	decoded, err := q.Decode(codes, scales)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	delete(m.Values, codesName)
	delete(m.Values, scalesName)
	m.Values[name] = decoded
	return nil
}
