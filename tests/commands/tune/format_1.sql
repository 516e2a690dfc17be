BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'tune');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'calibrant','{"format": 1, "settings": {"target": "mc-temperature", "seed": 0, "space": {}, "train_rows_hash": null, "weights_hash": null, "scores": "logits", "val_rows_hash": 31060987517775895, "folds_hash": "a9baaee33f99c742c0ca6026a421d0548c2fc9e010c19ab497fa9784155672f9"}, "ranges": {"draws": {"step": 1, "start": 10, "low": 1, "high": 320}, "low": {"start": 0.1, "kind": "logit"}, "high": {"start": 1.0}}}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'draws',12.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(2,1,'low',3.42952538390007277691e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(3,1,'high',1.43557272304301242193e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
INSERT INTO "trial_params" VALUES(4,2,'draws',23.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(5,2,'low',1.66088077654991755904e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(6,2,'high',1.10437131524912612867e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
INSERT INTO "trial_params" VALUES(7,3,'draws',4.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(8,3,'low',1.17128035256915355444e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(9,3,'high',8.43116031512506247658e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
INSERT INTO "trial_params" VALUES(10,4,'draws',24.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(11,4,'low',7.46303389183719245725e-02,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(12,4,'high',2.11181059162617446034e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
INSERT INTO "trial_params" VALUES(13,5,'draws',36.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(14,5,'low',6.65601864516770502788e-02,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(15,5,'high',4.56806167719757283407e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
INSERT INTO "trial_params" VALUES(16,6,'draws',69.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 320}}');
INSERT INTO "trial_params" VALUES(17,6,'low',1.04846103870570181437e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 0.999999999999, "log": false}}');
INSERT INTO "trial_params" VALUES(18,6,'high',17.0678709225562,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 1e-12, "high": 1000000000000.0, "log": true}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'cost','0.014204086999598076');
INSERT INTO "trial_user_attributes" VALUES(2,1,'sizes','{}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'cost','0.01313653999932285');
INSERT INTO "trial_user_attributes" VALUES(4,2,'sizes','{}');
INSERT INTO "trial_user_attributes" VALUES(5,3,'cost','0.012106697999115568');
INSERT INTO "trial_user_attributes" VALUES(6,3,'sizes','{}');
INSERT INTO "trial_user_attributes" VALUES(7,4,'cost','0.004463200000827783');
INSERT INTO "trial_user_attributes" VALUES(8,4,'sizes','{}');
INSERT INTO "trial_user_attributes" VALUES(9,5,'cost','0.009159262999673956');
INSERT INTO "trial_user_attributes" VALUES(10,5,'sizes','{}');
INSERT INTO "trial_user_attributes" VALUES(11,6,'cost','0.014704602001074818');
INSERT INTO "trial_user_attributes" VALUES(12,6,'sizes','{}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,1.03781815218024964231e+00,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,1.25974602788080169979e+00,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,2.27688803075434,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,9.28909432467879381256e-01,'FINITE');
INSERT INTO "trial_values" VALUES(5,5,0,7.62407460959495297814e-01,'FINITE');
INSERT INTO "trial_values" VALUES(6,6,0,0.816504535819242,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 16:11:14.678892','2026-12-25 16:11:15.109079');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 16:11:15.209420','2026-12-25 16:11:15.513656');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-25 16:11:15.604397','2026-12-25 16:11:15.915982');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-25 16:11:16.004997','2026-12-25 16:11:16.284290');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2026-12-25 16:11:16.375295','2026-12-25 16:11:16.751426');
INSERT INTO "trials" VALUES(6,5,1,'COMPLETE','2026-12-25 16:11:16.860665','2026-12-25 16:11:17.264065');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
