package nanotron

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// configCopy is the model's config as one file states it. nanotron saves it in two.
type configCopy struct {
	file     string
	config   *modelConfig
	warnings []string
}

// readCopies returns config.yaml's copy, from which nanotron builds the model, before model_config.json's.
func readCopies(dir layouts.Dir, inRun document) (copies []configCopy, warnings []string, err error) {
	add := func(file string, doc document, warnings []string) error {
		c, err := parseModelConfig(doc)
		var ofKeys []string
		if err == nil {
			ofKeys, err = c.checkKeys()
		}
		if err != nil {
			return fmt.Errorf("%s: %w", dir.Path(file), err)
		}
		copies = append(copies, configCopy{file, c, append(warnings, ofKeys...)})
		return nil
	}
	if inRun != nil {
		if err := add(runConfigFile, inRun, nil); err != nil {
			return nil, nil, err
		}
	}
	switch saved, ofSaved, err := readDocument(dir, modelConfigFile); {
	case err != nil && inRun != nil: // nanotron asks only whether the file exists
		return copies, []string{fmt.Sprintf("%v; the model is taken from %s, as in nanotron", err, runConfigFile)}, nil
	case err != nil:
		return nil, nil, err
	case saved != nil:
		err := add(modelConfigFile, saved, ofSaved)
		return copies, nil, err
	case inRun == nil:
		return nil, nil, fmt.Errorf("%s is missing, and no %s has model.model_config; copy either from the run", dir.Path(modelConfigFile), runConfigFile)
	}
	return copies, []string{fmt.Sprintf("%s is missing: the save may have failed, and nanotron would not resume from it", dir.Path(modelConfigFile))}, nil
}

// chooseCopy lets the stored tensors decide between two copies that describe different models.
func chooseCopy(dir layouts.Dir, copies []configCopy, inv *inventory) (*modelConfig, []string, error) {
	a, b := copies[0], copies[len(copies)-1]
	if a.config.interleaved() == b.config.interleaved() && a.config.spec().Equal(b.config.spec()) {
		warnings := slices.Concat(a.warnings, b.warnings)
		slices.Sort(warnings)
		return b.config, slices.Compact(warnings), nil
	}
	disagreement := fmt.Sprintf("%s and %s disagree on %q", dir.Path(b.file), a.file, differingKeys(a.config, b.config))
	fitting := slices.DeleteFunc(copies, func(c configCopy) bool {
		_, err := bind(dir, placement{config: c.config, spec: c.config.spec()}, inv)
		return err != nil
	})
	if len(fitting) != 1 {
		return nil, nil, fmt.Errorf("%s, and the stored tensors do not show which is right; correct the one that is wrong", disagreement)
	}
	chosen := fitting[0]
	return chosen.config, append(chosen.warnings, fmt.Sprintf("%s; %s is followed, because the stored tensors fit it", disagreement, chosen.file)), nil
}

func differingKeys(a, b *modelConfig) []string {
	var x, y document
	_, _ = recode(a, &x), recode(b, &y) // both have been through recode already
	return slices.DeleteFunc(slices.Sorted(maps.Keys(merged(x, y))), func(key string) bool { return fmt.Sprint(x[key]) == fmt.Sprint(y[key]) })
}

// ignoreStoredHead sets aside a head that nanotron would not load, because the config ties it to the embedding.
func ignoreStoredHead(c *modelConfig, inv *inventory) (warnings []string) {
	files := inv.weights["model."+headName]
	if !c.Tied || !c.Qwen.Is || files == nil {
		return nil
	}
	delete(inv.weights, "model."+headName)
	for _, file := range files {
		inv.omitted = append(inv.omitted, layouts.Omission{Rule: "head of a tied model", Name: file.name.path(), Bytes: file.view.Size()})
	}
	return []string{"tie_word_embeddings is true, so the stored lm_head is left out, as nanotron would leave it; set it to false to keep that head"}
}
