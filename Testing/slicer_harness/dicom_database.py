"""A stand-in for the members of ctkDICOMDatabase and ctkDICOMIndexer that the extension uses."""

import shutil

import pydicom


class Database:
    isOpen = True

    def __init__(self, directory):
        self.directory, self.headers = directory, {}

    def _list_values(self, keyword, filter_keyword=None, value=None):
        headers = (each for each in self.headers.values() if not filter_keyword or each.get(filter_keyword) == value)
        return tuple(dict.fromkeys(str(header.get(keyword, "")) for header in headers))

    def patients(self):
        return self._list_values("PatientID")

    def nameForPatient(self, patient):
        return self._list_values("PatientName", "PatientID", patient)[0]

    def studiesForPatient(self, patient):
        return self._list_values("StudyInstanceUID", "PatientID", patient)

    def seriesForStudy(self, study):
        return self._list_values("SeriesInstanceUID", "StudyInstanceUID", study)

    def fieldForSeries(self, field, series):
        return self._list_values(field, "SeriesInstanceUID", series)[0]

    def filesForSeries(self, series):
        return tuple(file for file, header in self.headers.items() if header.SeriesInstanceUID == series)

    def allFiles(self):
        return tuple(self.headers)

    def fileForInstance(self, uid):
        return next((file for file, header in self.headers.items() if header.SOPInstanceUID == uid), "")


class Indexer:
    def addListOfFiles(self, database, files, copyFile, /):
        for file in files:
            stored = shutil.copyfile(file, database.directory / f"{len(database.headers)}.dcm") if copyFile else file
            database.headers[str(stored)] = pydicom.dcmread(stored, stop_before_pixels=True)

    def waitForImportFinished(self):
        """The import is not in the background here."""
