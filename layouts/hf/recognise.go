package hf

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Recognise reads a state dict in Hugging Face names as the model that config describes. If config
// is nil or of an unknown family, the model has no Spec.
func Recognise(config *model.Config, tensors map[string]*shard.Stored) (*layouts.Checkpoint, error) {
	return (&source{where: "the state dict", configName: "the config", config: config, tensors: tensors}).recognise(false)
}

// source is a state dict and its config, on their way to becoming a Checkpoint.
type source struct {
	where, configName string // for messages
	config            *model.Config
	tensors           map[string]*shard.Stored
	metadata          map[string]string
	saidFused         bool // by the user, or by our manifest

	spec         *model.Spec
	names        model.Names
	quantisation model.Quantisation
	unfused      int // slices taken so far from the fused tensors of an unknown family
	checkpoint   layouts.Checkpoint
}

func (s *source) warn(format string, args ...any) {
	s.checkpoint.Warnings = append(s.checkpoint.Warnings, fmt.Sprintf(format, args...))
}

func (s *source) recognise(asStored bool) (*layouts.Checkpoint, error) {
	err := s.refuseForeign()
	if err != nil {
		return nil, err
	}
	if s.quantisation, err = s.config.Quantisation(); err != nil && s.looksQuantised() {
		return nil, fmt.Errorf("%s: %w", s.configName, err)
	}
	if s.config != nil && !asStored {
		if s.spec, err = s.config.Spec(); err != nil && !errors.Is(err, model.ErrUnknownFamily) {
			return nil, fmt.Errorf("%s: %w", s.configName, err)
		}
	}
	s.checkpoint.Layout = Published.Name()
	if s.spec == nil {
		err = s.readPlain(asStored)
	} else {
		err = s.readFamily()
	}
	if err != nil {
		return nil, err
	}
	if s.config.Unquantised() != s.config && !s.checkpoint.Model.Quantised() {
		s.warn("%s describes quantised weights, but these are not quantised; its quantization_config is left out", s.configName)
	}
	return &s.checkpoint, nil
}

func (s *source) looksQuantised() bool {
	values := make(shard.Values, len(s.tensors))
	for name, stored := range s.tensors {
		values[name] = stored
	}
	return (&model.Model{Values: values}).Quantised()
}

// refuseForeign names the kinds of checkpoint that show in their tensors' names.
func (s *source) refuseForeign() error {
	var first, cause string
	for name := range s.tensors {
		switch {
		case first != "" && name > first:
		case strings.Contains(name, ".lora_A"):
			first, cause = name, loraAdvice
		case strings.HasSuffix(name, ".qweight"):
			first, cause = name, "is quantised with AWQ or GPTQ, which cannot be read; use the model's unquantised weights"
		}
	}
	if first != "" {
		return fmt.Errorf("%s: %s %s", s.where, first, cause)
	}
	return nil
}

func (s *source) readFamily() error {
	s.names, _ = s.config.Names() // the family is known
	if s.tensors[s.names.Of(s.spec, model.Param{Role: model.FinalNorm})] == nil {
		s.names.Prefix = s.storedPrefix()
	}
	if err := s.countMTP(); err != nil {
		return err
	}
	unfused := s.names
	if err := s.findExpertForm(); err != nil {
		return err
	}
	untouched := *s
	err := s.readTensors(s.names)
	if err != nil && len(s.spec.MTP) > 0 {
		*s = untouched
		err = s.readUnlikeMTP(unfused, err)
	}
	return err
}

// readTensors binds the parameters and accounts for all else. The MTP layers go by their own names.
func (s *source) readTensors(mtpNames model.Names) error {
	left := maps.Clone(s.tensors)
	var binder shard.Binder
	for t := range s.storedTensors(mtpNames) {
		if err := s.bind(&binder, t, left); err != nil {
			return err
		}
	}
	values, err := binder.Values()
	if err != nil {
		return fmt.Errorf("%s: %w", s.where, err)
	}
	s.checkpoint.Model = &model.Model{Spec: s.spec, Config: s.config, Values: values}
	s.checkpoint.Ranks = &ranks{s.spec, s.names, s.quantisation, s.tensors}
	if err := s.takeCopies(left); err != nil {
		return err
	}
	return s.carry(left)
}

// storedPrefix finds a language model that was saved without its wrapper, or with one that its
// config does not mention, such as those of DistributedDataParallel and torch.compile.
func (s *source) storedPrefix() string {
	for _, prefix := range []string{"", "language_model.", "module.", "_orig_mod."} {
		names := s.names
		if names.Prefix = prefix; s.tensors[names.Of(s.spec, model.Param{Role: model.FinalNorm})] != nil {
			return prefix
		}
	}
	return s.names.Prefix
}

// bind takes one tensor of the architecture, or its codes and scales, out of left.
func (s *source) bind(binder *shard.Binder, t model.Tensor, left map[string]*shard.Stored) error {
	q := s.quantisationOf(t.Name)
	if name, _ := q.Names(t.Name); left[name] == nil && t.Presence == model.Unused {
		return nil
	}
	placements := t.Placements(q)
	held := map[string]*shard.Stored{}
	for _, p := range placements {
		if stored := left[p.Name]; stored != nil {
			held[p.Name] = stored
			delete(left, p.Name)
		}
	}
	if err := s.checkDType(t, q, held); err != nil {
		return err
	}
	for _, p := range placements {
		if stored := held[p.Name]; stored != nil && t.Presence == model.Unused {
			s.omit(unusedRule, p.Name, infoOf(stored))
		} else if stored != nil {
			s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
		}
	}
	if t.Presence == model.Unused {
		return nil
	}
	return binder.Bind(s.where, held, placements)
}

// quantisationOf returns how a tensor is stored. A quantised model keeps some of its tensors plain.
func (s *source) quantisationOf(name string) model.Quantisation {
	if codes, scales := s.quantisation.Names(name); s.tensors[scales] != nil || codes != name && s.tensors[codes] != nil {
		return s.quantisation
	}
	return model.Quantisation{}
}

func (s *source) checkDType(t model.Tensor, q model.Quantisation, held map[string]*shard.Stored) error {
	name, scales := q.Names(t.Name)
	stored := held[name]
	if stored == nil {
		if s.tensors[t.Name+"_blocks"] != nil {
			return fmt.Errorf("%s: %s_blocks is MXFP4, but %s has no such quantization_config", s.where, t.Name, s.configName)
		}
		return nil // the binder says what is missing
	}
	var problem string
	switch dtype := stored.DType(); {
	case q.Method == "" && dtype.Size() == 1 && s.tensors[scales] != nil:
		problem = fmt.Sprintf("has FP8 scales, but %s has no such quantization_config", s.configName)
	case q.Method == "" && dtype.Size() == 1 && dtype.IsFloat():
		problem = fmt.Sprintf("is FP8, but its scales %s are missing; without them its values are meaningless", scales)
	case q.Method == "" && !dtype.IsFloat():
		problem = fmt.Sprintf("is %v; want a float type", dtype)
	case q.Method == model.FP8 && dtype != tensor.F8E4M3:
		problem = fmt.Sprintf("is %v, but has the FP8 scales %s; if it has been dequantised, a config with no quantization_config reads it as it is", dtype, scales)
	case q.Method == model.MXFP4 && dtype != tensor.U8:
		problem = fmt.Sprintf("is %v; want U8 for MXFP4", dtype)
	case q.Method != "" && t.Param.Role == model.Embedding:
		problem = "is quantised, which is not supported for embeddings"
	default:
		return nil
	}
	return fmt.Errorf("%s: %s %s", stored.Chunks()[0].View.File.Name(), name, problem)
}

const unusedRule = "never read by transformers"

func infoOf(v shard.Value) tensor.Info { return tensor.Info{DType: v.DType(), Shape: v.Shape()} }

func (s *source) omit(rule, name string, info tensor.Info) {
	s.checkpoint.Omitted = append(s.checkpoint.Omitted, layouts.Omission{Rule: rule, Name: name, Bytes: info.Size()})
}

// carry accounts for the tensors that the architecture has no place for.
func (s *source) carry(left map[string]*shard.Stored) error {
	m, usual := s.checkpoint.Model, s.usualNames()
	var strangers []string
	for _, name := range slices.Sorted(maps.Keys(left)) {
		stored := left[name]
		switch {
		case strings.HasSuffix(name, "rotary_emb.inv_freq"):
			s.omit("rotary inv_freq buffer", name, infoOf(stored))
			continue
		case usual[numbersHidden(name)] && stored.Shape().Elements() > 0, m.Values[name] != nil:
			return fmt.Errorf("%s: %s has no place in the model that %s describes; is it the right config?", s.where, name, s.configName)
		case s.names.LayerOf(name) >= 0:
			strangers = append(strangers, name)
		}
		s.carryAs(name, stored)
	}
	if len(strangers) > 0 {
		s.warn("%d tensors in the layers, such as %s, are no part of %s: they are carried, but no forward pass uses them",
			len(strangers), strconv.Quote(strangers[0]), s.config.Family())
	}
	return nil
}

func (s *source) carryAs(name string, stored *shard.Stored) {
	m := s.checkpoint.Model
	m.Values[name], m.Carried = stored, append(m.Carried, name)
	s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
}

// usualNames returns the names that the family could give to a parameter, with their numbers hidden.
// A tensor so named that is left over, such as a ninth expert of eight, contradicts the config.
func (s *source) usualNames() map[string]bool {
	usual := map[string]bool{}
	for _, role := range model.Roles() {
		usual[numbersHidden(s.names.Of(s.spec, model.Param{Role: role}))] = true
	}
	for _, name := range []string{gateUpName, downName} {
		usual[numbersHidden(s.names.ExpertModule(0)+name)] = true
	}
	return usual
}

var number = regexp.MustCompile(`\.\d+\.`)

func numbersHidden(name string) string { return number.ReplaceAllString(name, ".N.") }
