package nanotron

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// settings holds a checkpoint's three config files. It is the Native of an opened checkpoint.
type settings struct {
	model *modelConfig
	// run and metadata are config.yaml and checkpoint_metadata.json, or nil.
	run, metadata document
	version       version
}

// version is a checkpoint format's number together with its style of file names. The number alone
// does not tell the style: 1.2 had both.
type version struct {
	number  string
	doubled bool
}

var versions = []version{{"1.2", true}, {"1.3", true}, {"1.4", false}, {"1.5", false}}

func readSettings(dir layouts.Dir) (s *settings, warnings []string, err error) {
	s = &settings{}
	if s.run, err = readDocument(dir, runConfigFile); err != nil {
		return nil, nil, err
	}
	if s.metadata, err = readDocument(dir, metadataFile); err != nil {
		return nil, nil, err
	}
	saved, err := readDocument(dir, modelConfigFile)
	if err != nil {
		return nil, nil, err
	}
	if s.model, err = chooseModelConfig(dir, saved, section(section(s.run, "model"), "model_config")); err != nil {
		return nil, nil, err
	}
	if saved == nil {
		warnings = append(warnings, fmt.Sprintf("%s is missing: the save may have failed, and nanotron would not resume from it", dir.Path(modelConfigFile)))
	}
	if s.model.Other["rope_scaling"] != nil {
		warnings = append(warnings, "rope_scaling is set, but nanotron ignores it; the model is read as it was trained, without")
	}
	if number, ok := s.metadata[versionKey]; ok {
		s.version.number = fmt.Sprint(number)
	}
	return s, warnings, nil
}

// chooseModelConfig takes either copy of the model's config. If there are two, they must agree on
// what the model computes.
func chooseModelConfig(dir layouts.Dir, saved, inRun document) (*modelConfig, error) {
	var configs []*modelConfig
	for _, source := range []struct {
		file string
		doc  document
	}{{modelConfigFile, saved}, {runConfigFile, inRun}} {
		if source.doc == nil {
			continue
		}
		c, err := parseModelConfig(source.doc)
		if err == nil {
			err = c.checkKeys()
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", dir.Path(source.file), err)
		}
		configs = append(configs, c)
	}
	if len(configs) == 0 {
		return nil, fmt.Errorf("%s is missing, and no %s has model.model_config; copy either from the run", dir.Path(modelConfigFile), runConfigFile)
	}
	if a, b := configs[0], configs[len(configs)-1]; a.interleaved() != b.interleaved() || !a.spec().Equal(b.spec()) {
		keys := slices.DeleteFunc(slices.Sorted(maps.Keys(merged(saved, inRun))), func(key string) bool {
			return fmt.Sprint(saved[key]) == fmt.Sprint(inRun[key])
		})
		return nil, fmt.Errorf("%s and %s disagree on %q; correct the one that is wrong", dir.Path(modelConfigFile), runConfigFile, keys)
	}
	return configs[0], nil
}

// vocabMultiple returns make_vocab_size_divisible_by, or 0 if it is unknown.
func (s *settings) vocabMultiple() int {
	args := section(s.run, "model")
	value, given := args["make_vocab_size_divisible_by"]
	if args != nil && !given {
		return 1
	}
	if multiple, ok := value.(int); ok && multiple > 0 && multiple <= maxVocab {
		return multiple
	}
	return 0
}

// withRun returns the settings completed for a grid. Those of source, which may be nil, are kept
// if the version is the same: one version's parser refuses another's training sections.
func (s settings) withRun(source *settings, grid layouts.Grid, modelArgs document) (*settings, error) {
	var modelDoc document
	if err := recode(s.model, &modelDoc); err != nil {
		return nil, err
	}
	s.run = document{
		"general":     document{"project": "moeckpt"},
		"parallelism": document{"dp": 1},
		"model":       document{"init_method": document{"std": 0.02}},
		"tokenizer":   document{},
	}
	s.metadata = document{"dp": 1, "metas": firstStep(s.version)}
	if source != nil && source.version == s.version {
		s.run, s.metadata = merged(s.run, source.run), merged(s.metadata, source.metadata)
	}
	s.run["parallelism"] = merged(section(s.run, "parallelism"), document{"tp": grid.TP, "pp": grid.PP, "expert_parallel_size": grid.EP})
	s.run["model"] = merged(merged(section(s.run, "model"), modelArgs), document{"model_config": modelDoc})
	s.metadata = merged(s.metadata, document{"tp": grid.TP, versionKey: s.version.number})
	return &s, nil
}

// firstStep is the progress of a run that has not begun.
func firstStep(v version) document {
	metas := document{"last_train_step": 0, "consumed_train_samples": 0}
	if v.number != "1.2" {
		metas["last_stage_idx"] = 0
		metas["data_stages"] = []any{document{"name": "stable", "start_training_step": 1, "consumed_train_samples": 0}}
	}
	return metas
}
