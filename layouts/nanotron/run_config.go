package nanotron

import (
	"fmt"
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

// readSettings reads the three files. It leaves s.model for the caller to choose among copies.
func readSettings(dir layouts.Dir) (s *settings, copies []configCopy, warnings []string, err error) {
	s = &settings{}
	var ofRun, ofMetadata []string
	if s.run, ofRun, err = readDocument(dir, runConfigFile); err != nil {
		return nil, nil, nil, err
	}
	if s.metadata, ofMetadata, err = readDocument(dir, metadataFile); err != nil {
		return nil, nil, nil, err
	}
	if number, ok := s.metadata[versionKey]; ok {
		s.version.number = fmt.Sprint(number)
	}
	copies, warnings, err = readCopies(dir, section(section(s.run, "model"), "model_config"))
	return s, copies, slices.Concat(ofRun, ofMetadata, warnings), err
}

// step returns the number of training steps behind the checkpoint.
func (s *settings) step() int {
	step, ok := wholeNumber(section(s.metadata, "metas")["last_train_step"])
	if !ok {
		step, _ = wholeNumber(section(s.run, "general")["step"])
	}
	return max(step, 0)
}

// dataRanks returns the run's data-parallel size.
func (s *settings) dataRanks() int {
	dp, _ := wholeNumber(section(s.run, "parallelism")["dp"])
	return max(dp, 1)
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
	if grid.DP > 0 {
		s.run["parallelism"], s.metadata = merged(section(s.run, "parallelism"), document{"dp": grid.DP}), merged(s.metadata, document{"dp": grid.DP})
	}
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
