package hf

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// stateDict holds tensors by their stored names.
type stateDict map[string]*shard.Stored

func (d stateDict) dtype(name string) tensor.DType {
	if d[name] == nil {
		return 0
	}
	return d[name].DType()
}

// schemeOf returns how a tensor is stored, or nil: a quantised model keeps some of its tensors plain.
func (d stateDict) schemeOf(set schemes.Set, name string) schemes.Scheme {
	return set.Of(func(part schemes.Part) (info tensor.Info) {
		if stored := d[part.Name(name)]; stored != nil {
			info = infoOf(stored)
		}
		return info
	})
}

func (d stateDict) lookQuantised() bool {
	values := make(shard.Values, len(d))
	for name, stored := range d {
		values[name] = stored
	}
	return (&model.Model{Values: values}).Quantised()
}

// withModelOptFile makes a quantization_config of the file in which ModelOpt's earlier exports have their only account.
func withModelOptFile(config *model.Config, dir layouts.Dir) (*model.Config, error) {
	data, err := dir.ReadFile(ModelOptFile)
	if err != nil {
		return nil, err
	}
	settings, err := pyjson.Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path(ModelOptFile), err)
	}
	settings.Set("quant_method", "modelopt")
	root, _ := pyjson.Parse(config.Bytes()) // It has been parsed before.
	root.Set("quantization_config", settings)
	return model.ParseConfig(root.Bytes())
}

// codesName returns the name under which a tensor's own values are stored.
func codesName(scheme schemes.Scheme, name string) string {
	if scheme == nil {
		return name
	}
	return scheme.Parts()[0].Name(name)
}

func isWideFloat(dtype tensor.DType) bool { return dtype.IsFloat() && dtype.Size() > 1 }

// checkDType refuses a tensor whose type does not fit its scheme. The binder says what is missing.
func (s *source) checkDType(t model.Tensor, scheme schemes.Scheme) error {
	name := codesName(scheme, t.Name)
	dtype := s.tensors.dtype(name)
	var problem string
	switch {
	case t.Param.Role.Class() == model.ClassIndex:
		if dtype != 0 && dtype != tensor.I64 && dtype != tensor.I32 {
			problem = fmt.Sprintf("is %v; want I64 or I32", dtype)
		}
	case scheme == nil && isWideFloat(dtype):
	case scheme == nil:
		problem = s.explainUnquantised(name)
	case dtype != 0 && !scheme.Parts()[0].Accepts(dtype):
		problem = fmt.Sprintf("is %v, but has the %v scales %s; want %v", dtype, scheme, scheme.Parts()[1].Name(t.Name), scheme.Parts()[0].DTypes[0])
		if isWideFloat(dtype) {
			problem += "; if it has been dequantised, a config with no quantization_config reads it as it is"
		}
	case t.Param.Role == model.Embedding:
		problem = "is quantised, which is not supported for embeddings"
	}
	if problem == "" {
		return nil
	}
	where := s.where
	if dtype != 0 {
		where = s.tensors[name].Chunks()[0].View.File.Name()
	}
	return fmt.Errorf("%s: %s %s", where, name, problem)
}

// explainUnquantised says what is wrong with a tensor that is neither a float nor in a scheme of the config.
func (s *source) explainUnquantised(name string) string {
	dtype := s.tensors.dtype(name)
	if scheme := s.tensors.schemeOf(schemes.All(), name); scheme != nil && s.tensors[codesName(scheme, name)] != nil {
		return fmt.Sprintf("is %v, but %s has no such quantization_config", scheme, s.configName)
	}
	for _, scheme := range slices.Concat(s.schemes, schemes.All()) {
		if parts := scheme.Parts(); parts[0].Name(name) == name && parts[0].Accepts(dtype) {
			return fmt.Sprintf("is %v, but its scales %s are missing; without them its values are meaningless", scheme, parts[1].Name(name))
		}
	}
	if dtype != 0 {
		return fmt.Sprintf("is %v; want a float type of 16 bits or more", dtype)
	}
	return ""
}
