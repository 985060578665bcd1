package model

import (
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/model/internal/noise"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Random returns a BF16 model of the config's architecture whose values are computed as they are
// read, from the seed alone. A depth other than 0 replaces the number of layers, and then leaves
// out multi-token prediction.
func Random(config *Config, depth int, seed uint64) (*Model, error) {
	spec, err := config.Spec()
	if err != nil {
		return nil, err
	}
	if depth != 0 && depth != len(spec.Layers) {
		if config, err = withDepth(config, spec, depth); err != nil {
			return nil, err
		}
		if spec, err = config.Spec(); err != nil {
			return nil, err
		}
	}
	m := &Model{Spec: spec, Config: config.Unquantised().WithDType(tensor.BF16), Values: shard.Values{}}
	for p := range spec.Params() {
		m.Values[p.String()] = randomValue(spec, p, seed)
	}
	return m, nil
}

// withDepth cuts the layers short, or lengthens them: by starting over, or else with copies of the last.
// A family may insist on the type of its last layer, so that is tried at the end too.
func withDepth(config *Config, spec *Spec, depth int) (resized *Config, err error) {
	if err := inRange("the number of layers", depth, 1, MaxLayers); err != nil {
		return nil, err
	}
	for _, way := range []struct {
		period    int
		keepsLast bool
	}{{len(spec.Layers), false}, {1, false}, {len(spec.Layers), true}} {
		wanted := spec.Clone()
		for len(wanted.Layers) < depth {
			wanted.Layers = append(wanted.Layers, wanted.Layers[len(wanted.Layers)-way.period])
		}
		if wanted.Layers, wanted.MTP = wanted.Layers[:depth], nil; way.keepsLast {
			wanted.Layers[depth-1] = spec.Layers[len(spec.Layers)-1]
		}
		if resized, err = ConfigFor(wanted, config); err == nil {
			break
		}
	}
	return resized, err
}

func randomValue(spec *Spec, p Param, seed uint64) shard.Value {
	shape, name := spec.Shape(p), fmt.Sprint(seed, " ", p)
	switch class := p.Role.Class(); {
	case spec.ZeroCentred(p.Role):
	case class == ClassNorm:
		return noise.NearOne(name, shape)
	case class == ClassSelection: // small beside the scores, or it would decide alone
		return noise.Signed(name, tensor.F32, shape, 0.1/float64(shape[0]))
	case class == ClassIndex:
		return noise.Choices(name, shape, spec.Layer(p.Layer).MoE.Experts)
	case class == ClassFloat32:
		return noise.Signed(name, tensor.F32, shape, 1/math.Sqrt(float64(shape[len(shape)-1])))
	case p.Role == Embedding && !spec.Tied:
		return noise.Signed(name, tensor.BF16, shape, 1)
	case len(shape) >= 2: // keeps the size of its input
		return noise.Signed(name, tensor.BF16, shape, 1/math.Sqrt(float64(shape[len(shape)-1])))
	}
	return noise.Signed(name, tensor.BF16, shape, 0.1)
}
