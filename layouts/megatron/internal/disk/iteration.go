package disk

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// TrackerFile selects the iteration that Megatron loads.
const TrackerFile = "latest_checkpointed_iteration.txt"

const (
	rankFile    = "model_optim_rng.pt"
	backendFile = "metadata.json"
	commonFile  = "common.pt"
)

var (
	rankDirName      = regexp.MustCompile(`^mp_rank_\d+(_\d+){0,2}$`)
	iterationDirName = regexp.MustCompile(`^(iter_\d+|release)$`)
	tokenizerName    = regexp.MustCompile(`^(tokeniz|special_tokens|added_tokens|vocab|merges|chat_template).*\.\w+$`)
)

// IterationNames returns the tracker's text for an iteration, and the directory that it selects. Iteration
// 0 is a release, which loads with no optimizer state and no --finetune.
func IterationNames(iteration int) (tracker, directory string) {
	if iteration == 0 {
		return "release", "release"
	}
	return strconv.Itoa(iteration), NumberedDirectory(iteration)
}

// NumberedDirectory names the directory of an iteration that is no release.
func NumberedDirectory(iteration int) string { return fmt.Sprintf("iter_%07d", iteration) }

// IsTokenizerFile reports whether a file is one of those that TokenizerFiles returns.
func IsTokenizerFile(name string) bool {
	return tokenizerName.MatchString(name) && !strings.Contains(name, "/")
}

// FindIteration returns the directory that holds the weights: dir itself, or the one that its tracker selects.
func FindIteration(dir layouts.Dir) (layouts.Dir, error) {
	if !dir.Has(TrackerFile) {
		if holdsWeights(dir) {
			return dir, nil
		}
		if found := IterationsIn(dir); len(found) > 0 {
			return dir, fmt.Errorf("%s is missing; name one of these directories instead: %s", dir.Path(TrackerFile), strings.Join(found, " "))
		}
		return dir, fmt.Errorf("%s: not a Megatron checkpoint: it has no %s, mp_rank_* or %s", dir.Path("."), TrackerFile, backendFile)
	}
	text, err := dir.ReadFile(TrackerFile)
	if err != nil {
		return dir, err
	}
	name := strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
	if name != "release" {
		number, err := strconv.ParseUint(name, 10, 63)
		if err != nil {
			return dir, fmt.Errorf("%s holds %.40q; want an iteration number or \"release\"", dir.Path(TrackerFile), name)
		}
		name = NumberedDirectory(int(number))
	}
	if !holdsWeights(dir.Sub(name)) {
		return dir, fmt.Errorf("%s selects %s, which holds no weights; directories that do: %v", dir.Path(TrackerFile), name, IterationsIn(dir))
	}
	return dir.Sub(name), nil
}

const copyFromNode = "copy it from the node that saved it"

// openSaved opens a file that one of the ranks wrote.
func openSaved(dir layouts.Dir, name string) (tensor.File, error) {
	file, err := dir.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is missing; %s, or use an earlier iteration", dir.Path(name), copyFromNode)
	}
	return file, err
}

func holdsWeights(dir layouts.Dir) bool { return IsDist(dir) || len(namesIn(dir, rankDirName)) > 0 }

// IsDist reports whether dir is a distributed checkpoint of any backend, which ReadDist tells apart.
func IsDist(dir layouts.Dir) bool {
	if text, err := dir.ReadFile(backendFile); err == nil && bytes.Contains(text, []byte("sharded_backend")) {
		return true
	}
	return dir.Has(dcp.MetadataName) && len(namesIn(dir, rankDirName)) == 0
}

// IterationsIn lists the directories that hold weights.
func IterationsIn(dir layouts.Dir) (found []string) {
	for _, name := range namesIn(dir, iterationDirName) {
		if holdsWeights(dir.Sub(name)) {
			found = append(found, name)
		}
	}
	return found
}

// namesIn lists the entries that match. What cannot be listed has none.
func namesIn(dir layouts.Dir, pattern *regexp.Regexp) (names []string) {
	entries, _ := dir.List(".")
	for _, entry := range entries {
		if pattern.MatchString(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// TokenizerFiles returns the tokenizer that newer releases save beside the weights.
func TokenizerFiles(dir layouts.Dir) (assets []layouts.Asset, err error) {
	for _, name := range namesIn(dir, tokenizerName) {
		file, err := dir.Open(name)
		if err != nil {
			return nil, err
		}
		assets = append(assets, layouts.Asset{Path: name, File: file})
	}
	return assets, nil
}
